"""What TensorFlow and JAX share: a step is a call into a runtime with threads of its own."""

from typing import Optional

from .. import patches
from ..hooks import Hooks
from ..journal import Journal
from ..plan import Plan
from ..tidying import Collections
from ..watch import Watch
from .loop import Loop


def start(journal: Journal, plan: Optional[Plan], light: bool) -> Loop:
    watch = Watch(journal)
    hooks = Hooks(watch, lambda: False)
    loop = Loop(watch, hooks, plan, light)
    if loop.fixes is not None:
        loop.fixes.offer({"gc": Collections})
    watch.collections.install(watch.here)
    patches.on_fork(lambda: None, lambda: hooks.attempt("fork", loop.restart_in_child))
    return loop
