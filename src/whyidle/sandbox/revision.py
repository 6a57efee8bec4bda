"""Puts other versions of some files where a trial sees them, in its private view of the folder."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from whyidle.sandbox.removal import remove

# Python trusts cached bytecode of a source with the same size and time, so the time is an old one.
MODIFIED_UNIX_S = 400_000_000


class Revision(NamedTuple):
    folder: str
    files: dict[str, str | None]  # By its full path: a file that stands in for it, or none.


def put_in_place(files: dict[str, str | None], locate: Callable[[str], str]) -> None:
    """Replace or remove these files. `locate` must give a path whose changes are private."""
    for path, source in sorted(files.items(), key=lambda each: each[1] is not None):
        for folder in Path(path).parents[::-1] if source else ():
            if not os.path.isdir(locate(str(folder))):
                remove(Path(locate(str(folder))))
                os.mkdir(locate(str(folder)))
        if not os.path.isdir(locate(os.path.dirname(path))):
            continue
        remove(target := Path(locate(path)))
        if source:
            shutil.copy(source, target, follow_symlinks=False)
            os.utime(target, (MODIFIED_UNIX_S,) * 2, follow_symlinks=False)
