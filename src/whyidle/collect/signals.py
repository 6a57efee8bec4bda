"""Passes on to the job each signal that was sent to whyidle and not to the job as well.

A signal does not say whether it was sent to one process or to many, as by a terminal, `killpg`,
Slurm or `pkill`. So witnesses stand beside the job, and get what all such senders send.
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
SPACING_S = 0.005  # Or the kernel would merge two of a kind.
# What only a witness got is forgotten this often.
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
        self._job, self._ended = job, False
        # What the second one gets was sent to the processes one by one, wherever they are.
        self._in_group, self._apart = self._witness(command, False), self._witness(command, True)
        thread = threading.Thread(target=self._relay, daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(self._end)

    def _witness(self, command: Sequence[str], apart: bool) -> "subprocess.Popen[bytes] | None":
        """It has the job's arguments, so that `pkill -f` finds both or neither."""
        python, pipe = (
            [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS],
            subprocess.PIPE,
        )
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            started = subprocess.Popen(
                [*python, *command], 0, None, pipe, pipe, start_new_session=apart
            )
            return self._cleanup.enter_context(started)
        except OSError:
            return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _end(self) -> None:
        self._ended = True
        os.write(self._wakeup, b"\0")

    def _relay(self) -> None:
        witnesses = (self._in_group, self._apart)
        unmatched: list[set[int]] = [set(), set()]
        waiting = b""
        while not self._ended:
            select.select([self._arrivals], [], [], 0 if waiting else FORGETTING_S)
            due = waiting + self._arrived()
            if due and not self._ended:
                time.sleep(SETTLING_S)
            fresh = [_signals_of(each) for each in witnesses]
            seen = [before | now for before, now in zip(unmatched, fresh, strict=True)]
            # Their sender may not have reached the witnesses yet, so they settle in turn.
            waiting = self._arrived()
            for number in (each for each in due if each in self._numbers):
                if number not in seen[1]:
                    self._pass_on(number, number in seen[0])
            unmatched = [
                (ever & set(waiting)) | (now - set(due) if due else set())
                for ever, now in zip(seen, fresh, strict=True)
            ]

    def _arrived(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._arrivals, 4096)
        return b""

    def _pass_on(self, number: int, was_sent_to_group: bool) -> None:
        with contextlib.suppress(OSError):
            if not was_sent_to_group:
                self._job.send_signal(number)
                time.sleep(SPACING_S)
            elif self._job.returncode is None and os.getpgid(self._job.pid) != os.getpgrp():
                # Started by a shell, the job would have led the group that it has now left.
                os.killpg(self._job.pid, number)


def _signals_of(witness: "subprocess.Popen[bytes] | None") -> set[int]:
    if witness and witness.stdin and witness.stdout:
        with contextlib.suppress(OSError):
            witness.stdin.write(b"?")
            return set(witness.stdout.read(4096))
    return set()
