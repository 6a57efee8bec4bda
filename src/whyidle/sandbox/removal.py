"""Deletes what a trial has left."""

import os
import shutil
from pathlib import Path


def remove(path: Path) -> None:
    """It never follows a link: those lead to the user's files."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink(missing_ok=True)
    for parent, folders, _ in os.walk(path):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                os.chmod(folder, 0o700)
    return shutil.rmtree(path)
