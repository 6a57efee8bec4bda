"""One append-only file of JSON lines per process, written at once so that a kill loses nothing.

No descriptor is kept: the job could close it and get its number for a file of its own.
"""

import contextlib
import ctypes
import errno
import json
import os
from _thread import get_ident
from collections import deque
from typing import Any, Deque, Optional, Sequence

from . import records
from .clock import now_ns

# A background thread seldom writes, since even a brief descriptor changes the job's next number.
LONGEST_DEFERRAL_NS = 500000000
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC
# These calls keep the GIL, so the job cannot close the descriptor between them.
_libc = ctypes.PyDLL(None, use_errno=True)


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.name = "%d-%s" % (os.getpid(), os.urandom(4).hex())
        self.broken = False
        self.background_thread: Optional[int] = None
        self._file = os.fsencode(self.path(".jsonl"))
        self._waiting: Deque[bytes] = deque()
        self._due_ns = 0

    def path(self, suffix: str) -> str:
        return os.path.join(self.folder, self.name + suffix)

    def write(self, record: Any) -> None:
        self._add(json.dumps((type(record).__name__, *record)).encode() + b"\n")

    def write_numbers(self, kind: Any, rows: Sequence[Any]) -> None:
        """Several times faster, for frequent records whose fields are all whole numbers."""
        template = b'["%b"%b]\n' % (kind.__name__.encode(), b",%d" * len(kind._fields))
        self._add(b"".join([template % row for row in rows]))

    def _add(self, line: bytes) -> None:
        if not self.broken:
            self._waiting.append(line)
            if get_ident() != self.background_thread or now_ns() > self._due_ns:
                self.flush()

    def flush(self) -> None:
        if self.broken or not self._waiting:
            return
        self._due_ns = now_ns() + LONGEST_DEFERRAL_NS
        file = _libc.open(self._file, _APPEND, 0o600)
        if file < 0:
            # A vanished folder must not reach the job. Out of descriptors, the lines can wait.
            self.broken = ctypes.get_errno() != errno.EMFILE
            return
        try:
            lines = []
            with contextlib.suppress(IndexError):  # Another thread may be flushing too.
                while self._waiting:
                    lines.append(self._waiting.popleft())
            text = b"".join(lines)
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
