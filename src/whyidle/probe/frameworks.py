"""Puts the hooks on each framework as it is imported. One process may import several."""

import os
import sys
from typing import Any, Dict, Optional

from .journal import Journal
from .plan import Plan

_loops: Dict[str, Any] = {}


def watch(module: Any, folder: str, plan: Optional[Plan]) -> None:
    name = module.__name__
    try:
        _install(module, folder, plan)
        open(os.path.join(folder, "framework-" + name), "a").close()
    except Exception as error:
        Journal(folder).note_failure(name, error)


def _install(module: Any, folder: str, plan: Optional[Plan]) -> None:
    name = module.__name__
    if name == "torch":
        from . import pytorch

        _loops["torch"] = pytorch.install(Journal(folder), plan)
        return
    if name == "keras" and module.backend.backend() == "torch":
        from . import keras

        keras.install(name, _loops["torch"], on_torch=True)
        return
    from . import graphs

    if "graphs" not in _loops:
        _loops["graphs"] = graphs.start(Journal(folder), plan)
    loop = _loops["graphs"]
    loop.watch.add_framework(os.path.dirname(module.__file__))
    if name == "jax":
        from . import jax

        jax.install(module, loop)
        return
    from . import keras, tensorflow

    if name != "tensorflow":
        keras.install(name, loop)
        return
    tensorflow.install(sys.modules[name], loop)
    if (1, 13) <= tensorflow.version(sys.modules[name]) < (2, 6):  # Keras was part of it then.
        keras.install("tensorflow.python.keras", loop)
