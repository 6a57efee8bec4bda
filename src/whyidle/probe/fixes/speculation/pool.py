"""Forked workers that take turns at building results, and hand them over in order.

One child leads them, so that the job pays for one fork. Results pass through a file in memory,
which needs no /dev/shm.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import socket
import struct
import termios
import threading
from typing import Any, Callable, Dict, Iterator, List, NoReturn, Optional, Tuple

from ...core.fix import first_line
from . import isolation
from .memory import InexactError

DEPTH = 2  # Results that each worker may have ready.
SLOT_BYTES = 2**36  # The file is sparse.
_STOP = signal.SIGRTMAX - 1
_LENGTH = struct.Struct("q")  # Of a result's description, or minus the signal that ended a worker.
_DEATHS: Dict[int, str] = {
    signal.SIGSYS: "building a batch opens a file for writing (as np.memmap does without "
    "mode='r'), uses one that the job has open, opens a connection or runs a program",
    signal.SIGSEGV: "building a batch writes to shared memory, or crashes in a worker",
}

Result = Tuple[Any, List[Any]]  # A description that can be pickled, and buffers.
# Given its place among the workers, and its isolation.
Work = Callable[[int, isolation.Isolation], Iterator[Result]]

_unreaped: List[int] = []


class Pool:
    def __init__(self, workers: int, work: Work) -> None:
        self.taken = 0
        self._owner = os.getpid()
        self._leader = 0
        self._offset = 0
        self._file = os.memfd_create("whyidle")
        self._inode = os.fstat(self._file).st_ino
        self._channels: List[socket.socket] = []
        theirs = []
        # The job's handlers must never run in a child, whatever is sent to its group.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            for _ in range(workers):
                near, far = socket.socketpair()
                self._channels.append(near)
                theirs.append(far)
            self._leader = os.fork()
            if not self._leader:
                _run_and_exit(self._lead, theirs, work)
        except BaseException:
            self.close()
            raise
        finally:
            for each in theirs:
                each.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _slot(self, number: int) -> int:
        return number % (DEPTH * len(self._channels)) * SLOT_BYTES

    def ready(self) -> int:
        waiting = [fcntl.ioctl(each, termios.FIONREAD, b"\0" * 8) for each in self._channels]
        return sum(int(_LENGTH.unpack(each)[0]) for each in waiting) // _LENGTH.size

    @contextlib.contextmanager
    def next_result(self, patience_s: float) -> Iterator[Any]:
        """Gives its description. Within the block, `read_into` gives its buffers in turn."""
        channel = self._channels[self.taken % len(self._channels)]
        channel.settimeout(patience_s)
        try:
            length = _LENGTH.unpack(channel.recv(_LENGTH.size) or _LENGTH.pack(0))[0]
        except socket.timeout:
            raise InexactError("a worker gave no batch for %.0f s" % patience_s) from None
        except ConnectionError:
            length = 0
        if length <= 0:
            raise InexactError(_DEATHS.get(-length, "a worker died"))
        self._offset, pickled = self._slot(self.taken), bytearray(length)
        self.read_into(pickled)
        description = pickle.loads(pickled)
        if isinstance(description, InexactError):
            raise description
        yield description
        self.taken += 1
        with contextlib.suppress(ConnectionError):
            channel.send(b"+", socket.MSG_NOSIGNAL)

    def read_into(self, buffer: Any) -> None:
        self._offset = _transfer(os.preadv, self._file, buffer, self._offset)

    def close(self) -> None:
        channels, self._channels = self._channels, []
        if not channels or os.getpid() != self._owner:
            return
        if self._leader:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._leader, _STOP)
            _unreaped.append(self._leader)
        numbers = [self._file, *(each.detach() for each in channels)]
        with contextlib.suppress(OSError):
            # A job that has closed every descriptor may have opened others under these numbers.
            for number in numbers if os.fstat(self._file).st_ino == self._inode else ():
                os.close(number)
        reap(os.WNOHANG)

    def _lead(self, channels: List[socket.socket], work: Work) -> None:
        isolation.signal_on_parents_death(_STOP)
        isolation.leave_the_job([self._file, *(each.fileno() for each in channels)])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        workers: Dict[int, socket.socket] = {}
        try:
            for place, channel in enumerate(channels):
                pid = os.fork()
                if not pid:
                    _run_and_exit(self._serve, place, channel.fileno(), work)
                workers[pid] = channel
            while os.getppid() == self._owner and signal.sigwait([_STOP, signal.SIGCHLD]) != _STOP:
                for pid in list(workers):
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        workers.pop(pid).send(_LENGTH.pack(-(status & 0x7F)))
        finally:
            for pid in workers:
                os.kill(pid, signal.SIGKILL)
            for pid in workers:
                os.waitpid(pid, 0)

    def _serve(self, place: int, channel: int, work: Work) -> None:
        isolation.signal_on_parents_death(signal.SIGKILL)
        os.set_blocking(channel, True)

        def results() -> Iterator[Result]:
            try:
                yield from work(place, isolation.Isolation(self._file, channel))
            except InexactError as error:
                yield error, []
            except BaseException as error:
                yield InexactError("the dataset fails in a worker, with " + first_line(error)), []

        def serve() -> None:
            for turn, (description, buffers) in enumerate(results()):
                pickled = pickle.dumps(description)
                offset = self._slot(turn * len(self._channels) + place)
                for each in (pickled, *buffers):
                    offset = _transfer(os.pwritev, self._file, each, offset)
                os.write(channel, _LENGTH.pack(len(pickled)))
                if turn + 1 >= DEPTH:
                    os.read(channel, 1)

        # OpenMP would wait for the threads that it had before the fork. A new thread gets new ones.
        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()


def reap(options: int = 0) -> None:
    for pid in list(_unreaped):
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(pid, options)[0]:
                continue
        _unreaped.remove(pid)


def _transfer(call: Any, file: int, buffer: Any, offset: int) -> int:
    left: Optional[memoryview] = memoryview(buffer).cast("B") if len(buffer) else None
    while left:
        count = call(file, [left], offset)
        if not count:
            raise EOFError("a worker's batch was cut short")
        left, offset = left[count:], offset + count
    return offset


def _run_and_exit(action: Callable[..., None], *arguments: Any) -> NoReturn:
    try:
        action(*arguments)
    finally:
        os._exit(0)
