"""Tells the journal what this process is: a trainer or a worker, its rank and its frameworks."""

import os
import sys
from typing import Optional, Tuple

from .. import START_FOLDER
from . import records
from .journal import Journal
from .ranks import place_in_job, starter_pid

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_installed(file: str) -> bool:
    """Whether a source file belongs to an installed package."""
    return "-packages" in file


def is_standard(file: str) -> bool:
    return file.startswith(STANDARD_LIBRARY) and not is_installed(file)


class Process:
    def __init__(self, journal: Journal) -> None:
        self.framework_folders: Tuple[str, ...] = ()
        self.import_ns = 0
        self.role: Optional[str] = None
        self._journal = journal

    def add_framework(self, folder: str) -> None:
        """Name a folder whose lines tell the user nothing. The NumPy beside it is one too."""
        folders = (folder, os.path.join(os.path.dirname(folder), "numpy"))
        self.framework_folders += tuple(os.path.join(each, "") for each in folders)
        role, self.role = self.role, None
        if role:
            self.introduce(role)

    def introduce(self, role: str) -> None:
        if self.role == role:
            return
        self.role = role
        main = sys.modules.get("__main__")
        script = None if getattr(main, "__spec__", None) else getattr(main, "__file__", None)
        process = records.Process(
            role,
            os.getpid(),
            starter_pid(),
            *place_in_job(),
            script,
            "%d.%d.%d" % sys.version_info[:3],
            START_FOLDER,
            STANDARD_LIBRARY,
            list(self.framework_folders),
        )
        self._journal.write(process)
        self._journal.write(records.Imported(self.import_ns))
