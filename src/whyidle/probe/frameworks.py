"""Puts the hooks on each framework as it is imported. One process may import several."""

import atexit
import os
import sys
from typing import Any, Dict, Optional

from . import NAMES, patches
from .imports import after_import, forget_imports
from .journal import Journal
from .plan import Plan


class Frameworks:
    def __init__(self, folder: str, plan: Optional[Plan], light: bool) -> None:
        self._folder = folder
        self._plan = plan
        self._light = light
        self._loops: Dict[str, Any] = {}
        atexit.register(self._finish)

    def install(self) -> None:
        for name in NAMES:
            after_import(name, self.watch)

    def remove(self) -> None:
        self._finish()
        atexit.unregister(self._finish)
        forget_imports()
        patches.undo_all()

    def _finish(self) -> None:
        for loop in self._loops.values():
            loop.hooks.attempt("exit", loop.finish)

    def watch(self, module: Any) -> None:
        try:
            self._hook(module)
            open(os.path.join(self._folder, "framework-" + module.__name__), "a").close()
        except Exception as error:
            Journal(self._folder).note_failure(module.__name__, error)
        # Handlers run last to first, and ours must come before those of the framework.
        atexit.unregister(self._finish)
        atexit.register(self._finish)

    def _hook(self, module: Any) -> None:
        name = module.__name__
        if name == "torch":
            from . import pytorch

            self._loops["torch"] = pytorch.install(Journal(self._folder), self._plan, self._light)
            return
        from . import graphs, jax, keras, tensorflow

        if name == "keras" and module.backend.backend() == "torch":
            keras.install(name, self._loops["torch"], on_torch=True)
            return
        if "graphs" not in self._loops:
            self._loops["graphs"] = graphs.start(Journal(self._folder), self._plan, self._light)
        loop = self._loops["graphs"]
        loop.watch.add_framework(os.path.dirname(module.__file__))
        if name == "jax":
            jax.install(module, loop)
        elif name != "tensorflow":
            keras.install(name, loop)
        else:
            tensorflow.install(sys.modules[name], loop)
            if (1, 13) <= tensorflow.version(sys.modules[name]) < (2, 6):  # Keras was part of it.
                keras.install("tensorflow.python.keras", loop)
