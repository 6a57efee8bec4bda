"""What TensorFlow and JAX share: a step is a call into a runtime with threads of its own."""

import atexit
import gc
import os
from typing import Optional

from ..hooks import Hooks
from ..journal import Journal
from ..plan import Plan
from ..watch import Watch
from .loop import Loop


def start(journal: Journal, plan: Optional[Plan]) -> Loop:
    watch = Watch(journal)
    hooks = Hooks(watch, lambda: False)
    loop = Loop(watch, hooks, plan)
    gc.callbacks.append(watch.on_collection)
    atexit.register(hooks.attempt, "exit", loop.finish)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: hooks.attempt("fork", loop.restart_in_child))
    return loop
