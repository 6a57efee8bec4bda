"""Notes the temporary files that Python would remove at exit, for a job that is ended early."""

import contextlib
import os
import sys
from typing import Any

from .transparent import wraps

LINK_PREFIX = "temporary-"


def note_for_launcher(folder: str, tempfile: Any) -> None:
    """Each gets a link in the journal's folder, for as long as the job leaves it to Python."""

    def note(path: Any) -> None:
        with contextlib.suppress(OSError):
            link = LINK_PREFIX + os.path.basename(os.fsdecode(path))
            os.symlink(os.path.abspath(path), os.path.join(folder, link))

    def noting(build: Any, is_removed: Any) -> Any:
        @wraps(build)
        def init(made: Any, *args: Any, **kwargs: Any) -> None:
            build(made, *args, **kwargs)
            if is_removed(made):
                note(made.name)

        return init

    directory, closer = tempfile.TemporaryDirectory, tempfile._TemporaryFileCloser
    directory.__init__ = noting(directory.__init__, lambda made: getattr(made, "_delete", True))
    closer.__init__ = noting(closer.__init__, lambda made: made.delete)
    make_folder = tempfile.mkdtemp

    @wraps(make_folder)
    def mkdtemp(*args: Any, **kwargs: Any) -> Any:
        path = make_folder(*args, **kwargs)
        if sys._getframe(2).f_globals.get("__name__") == "multiprocessing.util":
            note(path)
        return path

    tempfile.mkdtemp = mkdtemp
