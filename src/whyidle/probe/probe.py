"""Installs each framework's adapter as it is imported. One process may import several."""

import atexit
import importlib
import os
import threading
from typing import Any, Dict, Optional

from .adapters import ADAPTERS
from .core.imports import ImportClock, after_import, forget_imports
from .core.journal import Journal
from .core.loop import Loop
from .core.patches import lasting
from .plan import Plan


class Probe:
    def __init__(self, folder: str, plan: Optional[Plan], light: bool) -> None:
        self.loops: Dict[str, Loop] = {}
        self._folder = folder
        self._plan = plan or Plan({})
        self._light = light

    def loop(self, name: str) -> Loop:
        """Return the loop of this name. Frameworks that train together ask for the same one."""
        if name not in self.loops:
            self.loops[name] = Loop(self._folder, self._plan, self._light)
            self.loops[name].watch.process.import_ns = int(ImportClock.total_s * 1e9)
        return self.loops[name]

    def install(self) -> None:
        ImportClock.total_s = 0
        for name in ADAPTERS:
            after_import(name, self.watch)

    def remove(self) -> None:
        self._finish()
        atexit.unregister(self._finish)
        forget_imports()
        lasting.undo()

    def _finish(self) -> None:
        for loop in self.loops.values():
            loop.watch.hooks.attempt("exit", loop.finish)

    def watch(self, module: Any) -> None:
        try:
            adapter = importlib.import_module(".adapters." + ADAPTERS[module.__name__], __package__)
            adapter.install(module, self)
            if threading.current_thread() is threading.main_thread():
                for loop in self.loops.values():
                    loop.sampling.resume()
            open(os.path.join(self._folder, "framework-" + module.__name__), "a").close()
        except Exception as error:
            Journal(self._folder).note_failure(module.__name__, error)
        # Handlers run last to first, and ours must come before those of the framework.
        atexit.unregister(self._finish)
        atexit.register(self._finish)
