"""Call back once a module has been imported."""

import sys
import time

TYPE_CHECKING = False  # Importing typing would slow the start of every Python in the job.
if TYPE_CHECKING:
    from typing import Any, Callable


# A longer wait between two searches for a module is taken to be other work.
LONGEST_MODULE_S = 0.5


class ImportClock:
    """Time in imports, up to the end of the first one that is awaited."""

    latest_s, total_s = time.monotonic(), 0.0

    @classmethod
    def tick(cls) -> None:
        before_s, cls.latest_s = cls.latest_s, time.monotonic()
        if cls.latest_s - before_s < LONGEST_MODULE_S:
            cls.total_s += cls.latest_s - before_s


def after_import(name: str, callback: "Callable[[Any], None]") -> None:
    if sys.modules.get(name) is not None:  # None there blocks the import.
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


def forget_imports() -> None:
    for finder in [each for each in sys.meta_path if isinstance(each, _Finder)]:
        finder.armed = False
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, callback: "Callable[[Any], None]") -> None:
        self.name = name
        self.callback = callback
        self.armed = True

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        ImportClock.tick()
        if name != self.name or not self.armed:
            return None
        import importlib.util

        self.armed = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            # A search is not an import: only running the module disarms this finder.
            self.armed = True
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: "Any") -> None:
        execute = loader.exec_module

        def exec_module(module: "Any") -> None:
            began_s, before_s = time.monotonic(), ImportClock.total_s
            try:
                execute(module)
                ImportClock.total_s = before_s + time.monotonic() - began_s
            except BaseException as error:
                from .transparent import hide_frames

                hide_frames(error)
                raise
            if self.armed and module.__name__ == self.name:
                self.armed = False
                vars(loader).pop("exec_module", None)
                self.callback(module)

        loader.exec_module = exec_module
