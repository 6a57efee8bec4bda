"""Passes on to the job each signal that was sent to whyidle and not to the job as well.

A signal does not say whether it was sent to one process or to many, as by a terminal, `killpg`,
Slurm or `pkill`. So a witness stands beside the job, and gets what all such senders send.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

NAMES = "HUP INT QUIT ABRT USR1 USR2 ALRM TERM CONT URG XCPU VTALRM PROF WINCH IO PWR"
# For a sender that goes through the processes one by one.
SETTLING_S = 0.05
# What only the witness got is forgotten this often.
FORGETTING_S = 1.0
# It was born with every signal blocked. Asked with a byte, it names those that have come.
_WITNESS = """import os, _signal
while os.read(0, 1):
    taken = iter(lambda: _signal.sigtimedwait(_signal.valid_signals(), 0), None)
    os.write(1, bytes([0, *(each.si_signo for each in taken)]))
"""


class SignalRelay:
    """Enter it before the job starts, so that no signal is lost, and then call `begin`."""

    def __enter__(self) -> "SignalRelay":
        self._numbers = {getattr(signal, f"SIG{name}") for name in NAMES.split()}
        self._numbers |= set(range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
        self._cleanup = contextlib.ExitStack()
        self._arrivals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._cleanup.callback(os.close, self._arrivals)
        self._cleanup.callback(os.close, self._wakeup)
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._wakeup))
        # What nohup or a shell has set to be ignored must reach the job that way.
        self._catch({n for n in self._numbers if signal.getsignal(n) != signal.SIG_IGN})
        return self

    def __exit__(self, *_error: object) -> None:
        self._cleanup.close()

    def _catch(self, numbers: set[int]) -> None:
        for number in numbers:
            self._cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: None))

    def begin(self, job: "subprocess.Popen[bytes]", command: Sequence[str]) -> None:
        self._catch({n for n in self._numbers if signal.getsignal(n) == signal.SIG_IGN})
        self._job, self._witness, self._ended = job, None, False
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with contextlib.suppress(OSError):
                # With the job's arguments, so that `pkill -f` finds both or neither.
                python = [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS]
                pipe = subprocess.PIPE
                witness = subprocess.Popen([*python, *command], 0, stdin=pipe, stdout=pipe)
                self._witness = self._cleanup.enter_context(witness)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        thread = threading.Thread(target=self._relay, daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(self._end)

    def _end(self) -> None:
        self._ended = True
        os.write(self._wakeup, b"\0")

    def _relay(self) -> None:
        late: set[int] = set()
        while not self._ended:
            if select.select([self._arrivals], [], [], FORGETTING_S)[0] and not self._ended:
                time.sleep(SETTLING_S)
            witnessed, arrived = late | self._witnessed(), self._arrived()
            # These may have come on either side of our own reading.
            late = self._witnessed() if arrived else set()
            for number in sorted(arrived & self._numbers):
                self._pass_on(number, number in witnessed | late)

    def _arrived(self) -> set[int]:
        with contextlib.suppress(BlockingIOError):
            return set(os.read(self._arrivals, 4096))
        return set()

    def _witnessed(self) -> set[int]:
        if self._witness and self._witness.stdin and self._witness.stdout:
            with contextlib.suppress(OSError):
                self._witness.stdin.write(b"?")
                return set(self._witness.stdout.read(4096))
        return set()

    def _pass_on(self, number: int, was_sent_to_group: bool) -> None:
        with contextlib.suppress(OSError):
            if not was_sent_to_group:
                self._job.send_signal(number)
            elif self._job.returncode is None and os.getpgid(self._job.pid) != os.getpgrp():
                # Started by a shell, the job would have led the group that it has now left.
                os.killpg(self._job.pid, number)
