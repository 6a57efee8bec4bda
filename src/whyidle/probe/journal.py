"""One append-only file of JSON lines per process, unbuffered so that a kill loses nothing."""

import json
import os
from typing import IO, Any, Optional


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.name = "%d-%s" % (os.getpid(), os.urandom(4).hex())
        self.broken = False
        self._file: Optional[IO[bytes]] = None

    def path(self, suffix: str) -> str:
        return os.path.join(self.folder, self.name + suffix)

    def write(self, kind: str, *fields: Any) -> None:
        self.write_line(json.dumps((kind, *fields)).encode() + b"\n")

    def write_line(self, line: bytes) -> None:
        if self.broken:
            return
        try:
            if self._file is None:
                self._file = open(self.path(".jsonl"), "ab", buffering=0)  # noqa: SIM115
            self._file.write(line)
        except (OSError, ValueError):
            # A full disk or a vanished folder must not reach the job.
            self.broken = True

    def note(self, text: str) -> None:
        self.write("note", text)

    def note_failure(self, hook: str, error: BaseException) -> None:
        self.note("The %s hook was switched off after an error: %.200r" % (hook, error))

    def close(self) -> None:
        self.broken = True
        if self._file is not None:
            self._file.close()
