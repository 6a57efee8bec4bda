import sys

from whyidle.model.errors import InputError


def require_linux(what: str) -> None:
    if sys.platform != "linux":
        raise InputError(
            f"whyidle {what} needs Linux; on Windows, use it inside WSL. explain and compare read "
            "files on any system."
        )
