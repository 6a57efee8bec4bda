"""The folder that a tuning is saved in. What an earlier tuning left there is never lost."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from whyidle.fixes.setup import FILE_NAME, HEADER
from whyidle.model.errors import InputError

REPORT_NAME = "tuning.json"


class SavedTuning:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.had_result = False
        self._is_ready = False
        if folder is not None and os.path.lexists(file := folder / FILE_NAME):
            if not (file.is_file() and file.read_bytes().startswith(HEADER.encode())):
                raise InputError(
                    f"{file} was not written by tune. Move it, or choose another --save."
                )
            self.had_result = True
        self.earlier: Path | None = None

    def ready(self) -> Path:
        """Return the folder to write in. The first call copies the earlier tuning aside."""
        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="whyidle-tuned-"))
        if not self._is_ready:
            try:
                self._copy_earlier_files(self.folder)
            except OSError as error:
                raise InputError(f"Cannot save in {self.folder}: {error.strerror}.") from error
            self._is_ready = True
        return self.folder

    def _copy_earlier_files(self, folder: Path) -> None:
        files = [folder / name for name in (FILE_NAME, REPORT_NAME) if (folder / name).is_file()]
        if files:
            stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(files[-1].stat().st_mtime))
            self.earlier = Path(tempfile.mkdtemp(prefix=f"earlier-{stamp}-", dir=folder))
            for file in files:
                shutil.copy2(file, self.earlier)
