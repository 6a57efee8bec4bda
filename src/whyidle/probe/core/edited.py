"""Runs the job with other text in some of its source files, and leaves those files alone."""

import io
import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any, Dict

from .patches import lasting
from .transparent import PROBE_FOLDER

RUNNER = os.path.join(PROBE_FOLDER, "boot", "run_script.py")


def install(sources: Dict[str, str]) -> None:
    """Have Python run these texts in place of the files at these real paths."""
    get_code, open_code = SourceFileLoader.get_code, getattr(io, "open_code", None)

    def get_edited_code(loader: Any, name: str) -> Any:
        text = sources.get(os.path.realpath(loader.path))
        return get_code(loader, name) if text is None else loader.source_to_code(text, loader.path)

    def open_edited_code(path: str) -> Any:
        text = sources.get(os.path.realpath(path))
        assert open_code is not None
        return open_code(path) if text is None else io.BytesIO(text.encode())

    lasting.replace(SourceFileLoader, "get_code", get_edited_code)
    if open_code is None:  # Before Python 3.8, which has no sys.argv yet either.
        return
    lasting.replace(io, "open_code", open_edited_code)
    if os.path.realpath(sys.argv[0]) in sources:
        # The interpreter reads its script with no hook that Python could replace.
        with open("/proc/self/cmdline", "rb") as file:
            options = file.read().split(b"\0")[: -len(sys.argv) - 1]
        os.execv(sys.executable, [*map(os.fsdecode, options), RUNNER, *sys.argv])


def import_from_copy(folder: str, root: str) -> None:
    """Have a folder's modules found in its copy under `root`, as an editable install would not."""
    usual_hook, usual_init = sys.path_hooks[-1], SourceFileLoader.__init__

    def moved(path: str) -> str:
        is_inside = (path + "/").startswith(folder + "/") and "-packages" not in path
        return root + path if is_inside else path

    def find_in_copy(path: str) -> Any:
        return usual_hook(moved(path))

    def load_from_copy(loader: Any, fullname: str, path: str) -> None:
        usual_init(loader, fullname, moved(os.fspath(path)))

    sys.path_hooks[-1] = find_in_copy
    sys.path_importer_cache.clear()
    lasting.replace(SourceFileLoader, "__init__", load_from_copy)
