"""Notes the temporary files that Python would remove at exit, for a job that is ended early.

Each gets a link in the journal's folder, and the launcher removes them once the job is gone.
"""

import contextlib
import os
import sys
from typing import Any

from .patches import lasting

LINK_PREFIX = "temporary-"


def _note(folder: str, path: Any) -> None:
    with contextlib.suppress(OSError, ValueError):  # An abstract socket's name is no path.
        link = LINK_PREFIX + os.path.basename(os.fsdecode(path))
        os.symlink(os.path.abspath(path), os.path.join(folder, link))


def note_socket_folders(folder: str, util: Any) -> None:
    """Note the folder that multiprocessing makes for its sockets in each process."""
    original = util.get_temp_dir

    def get_temp_dir() -> Any:
        import multiprocessing

        process: Any = multiprocessing.current_process()
        was_given, path = process._config.get("tempdir"), original()
        if not was_given:  # Otherwise it may be a folder of the user's.
            _note(folder, path)
        return path

    lasting.replace(util, "get_temp_dir", get_temp_dir)


def note_sockets(folder: str, connection: Any) -> None:
    """Note each of multiprocessing's sockets, which may be in a folder of the user's."""
    original = connection.arbitrary_address

    def arbitrary_address(family: str) -> Any:
        address = original(family)
        if family == "AF_UNIX":
            _note(folder, address)
        return address

    lasting.replace(connection, "arbitrary_address", arbitrary_address)


def note_those_in_use(folder: str) -> None:
    """Note the temporary files and folders that the job has not chosen to keep."""
    import gc

    tempfile: Any = sys.modules.get("tempfile")
    for each in gc.get_objects() if tempfile else ():
        if type(each) is tempfile.TemporaryDirectory:
            if each._finalizer.alive and getattr(each, "_delete", True):
                _note(folder, each._finalizer.peek()[2][0])  # The job may have changed `name`.
        elif type(each) is tempfile._TemporaryFileCloser and each.delete and not each.close_called:
            _note(folder, each.name)
