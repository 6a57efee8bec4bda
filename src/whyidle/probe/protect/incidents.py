"""What the protection refused or failed at, so that the job is not blamed for it."""

import contextlib
import os
import re

# By name, so that this stays the real one once `os` has been diverted.
from os import open as open_descriptor
from typing import Optional

FILE_NAME = "root.incidents"
REFUSED_CONNECTION = "refused a connection to "


def refusal(peer: str, method: str = "") -> str:
    return "refused to send %s to %s" % (method, peer) if method else REFUSED_CONNECTION + peer


def peer_refused(text: str) -> Optional[str]:
    """Return what `--allow-host` would have to name, if the text is a `refusal`."""
    match = re.fullmatch("(?:%s|refused to send [A-Z-]+ to )(.+)" % REFUSED_CONNECTION, text)
    return match.group(1) if match else None


def record(scratch: str, text: str) -> None:
    """`text` completes "whyidle's protection ..."."""
    with contextlib.suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        file = open_descriptor(os.path.join(scratch, FILE_NAME), flags, 0o600)
        try:
            os.write(file, text.replace("\n", " ").encode(errors="replace") + b"\n")
        finally:
            os.close(file)
