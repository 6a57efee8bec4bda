"""What the protection refused or failed at, so that the job is not blamed for it."""

import contextlib
import os

# By name, so that this stays the real one once `os` has been diverted.
from os import open as open_descriptor

FILE_NAME = "root.incidents"


def record(scratch: str, text: str) -> None:
    """`text` completes "whyidle's protection ..."."""
    with contextlib.suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        file = open_descriptor(os.path.join(scratch, FILE_NAME), flags, 0o600)
        try:
            os.write(file, text.replace("\n", " ").encode(errors="replace") + b"\n")
        finally:
            os.close(file)
