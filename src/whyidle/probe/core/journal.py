"""One append-only file of JSON lines per process. Only steps wait to be written, and not long.

No descriptor is kept: the job could close it and get its number for a file of its own.
"""

import ctypes
import errno
import json
import os
import threading
from _thread import get_ident
from collections import deque
from typing import Any, Deque, Optional, Tuple

from . import records
from .clock import now_ns

# A background thread seldom writes, since even a brief descriptor changes the job's next number.
LONGEST_DEFERRAL_NS = 500000000
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC
# These calls keep the GIL, so the job cannot close the descriptor between them.
_libc = ctypes.PyDLL(None, use_errno=True)


def _template(kind: Any) -> bytes:
    return b'["%b"%b]\n' % (kind.__name__.encode(), b",%d" * len(kind._fields))


_STEP = _template(records.Step)


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._waiting: Deque[Any] = deque()  # Lines, and steps that are not yet formatted.
        # Queues a step's fields, to be written with the next record.
        self.add_step = self._waiting.append
        self.reset()

    def reset(self) -> None:
        """Begin a new file, as a forked child must."""
        self.broken = False
        self.background_thread: Optional[int] = None
        self._name = "%d-%s" % (os.getpid(), os.urandom(4).hex())
        self._file = os.fsencode(self.path(".jsonl"))
        self._lock = threading.RLock()  # So that two threads keep the lines in order.
        self._due_ns = 0
        self._waiting.clear()

    def path(self, suffix: str) -> str:
        return os.path.join(self.folder, self._name + suffix)

    def write(self, record: Any) -> None:
        self._add(json.dumps((type(record).__name__, *record)).encode() + b"\n")

    def write_numbers(self, kind: Any, fields: Tuple[int, ...]) -> None:
        """Write a record whose fields are all whole numbers, several times faster than `write`."""
        self._add(_template(kind) % fields)

    def _add(self, line: bytes) -> None:
        self._waiting.append(line)
        if get_ident() != self.background_thread or now_ns() > self._due_ns:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if self.broken:
                self._waiting.clear()
            elif self._waiting:
                self._due_ns = now_ns() + LONGEST_DEFERRAL_NS
                self._append_to_file()

    def _append_to_file(self) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        text = b"".join([each if type(each) is bytes else _STEP % each for each in taken])
        file = _libc.open(self._file, _APPEND, 0o600)
        if file < 0:
            # A vanished folder must not reach the job. Out of descriptors, the lines can wait.
            self.broken = ctypes.get_errno() != errno.EMFILE
            self._waiting.appendleft(text)
            return
        try:
            if _libc.write(file, text, ctypes.c_size_t(len(text))) != len(text):
                self.broken = True  # A full disk.
        finally:
            _libc.close(file)

    def note(self, text: str) -> None:
        self.write(records.Note(text))

    def note_failure(self, hook: str, error: BaseException) -> None:
        self.note("The %s hook was switched off after an error: %.200r" % (hook, error))

    def close(self) -> None:
        self.flush()
        self.broken = True
