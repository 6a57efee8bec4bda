"""Notes the temporary files that Python would remove at exit, for a job that is ended early.

Each gets a link in the journal's folder, and the launcher removes them once the job is gone.
"""

import contextlib
import os
import sys
from typing import Any

LINK_PREFIX = "temporary-"


def _note(folder: str, path: Any) -> None:
    with contextlib.suppress(OSError):
        link = LINK_PREFIX + os.path.basename(os.fsdecode(path))
        os.symlink(os.path.abspath(path), os.path.join(folder, link))


def note_socket_folders(folder: str, util: Any) -> None:
    """multiprocessing makes one in each worker, and workers are killed without warning."""
    original = util.get_temp_dir

    def get_temp_dir() -> Any:
        path = original()
        _note(folder, path)
        return path

    util.get_temp_dir = get_temp_dir


def note_those_in_use(folder: str) -> None:
    """Only now is it known which of them the job has chosen to keep."""
    import gc

    tempfile: Any = sys.modules.get("tempfile")
    for each in gc.get_objects() if tempfile else ():
        if type(each) is tempfile.TemporaryDirectory:
            if each._finalizer.alive and getattr(each, "_delete", True):
                _note(folder, each.name)
        elif type(each) is tempfile._TemporaryFileCloser and each.delete and not each.close_called:
            _note(folder, each.name)
