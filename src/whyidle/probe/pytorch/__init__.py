"""The hooks for PyTorch, put together."""

import os
from typing import Any, Optional

import torch

from .. import patches
from ..hooks import Hooks
from ..imports import after_import
from ..journal import Journal
from ..plan import Plan
from ..watch import Watch
from . import compiler
from .loop import Loop


def install(journal: Journal, plan: Optional[Plan], light: bool) -> Loop:
    watch = Watch(journal)
    watch.add_framework(os.path.dirname(torch.__file__))
    hooks = Hooks(watch, getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False))
    loop = Loop(watch, hooks, light)
    parts = (loop.updates, loop.loaders, loop.forwards, loop.window, loop.settings)
    for part in (*parts, loop.graph_steps):
        hooks.attempt(type(part).__name__.lower(), part.install)

    hooks.time("checkpoint", torch, "save")
    # pickle finds a function by its home module.
    patches.replace(torch.serialization, "save", torch.save)
    hooks.time("allocator", torch.cuda, "empty_cache")
    patches.replace(torch.cuda.memory, "empty_cache", torch.cuda.empty_cache)
    if plan is not None:
        loop.follow(plan)
    watch.collections.install(watch.here)

    def watch_compiler(_module: Any) -> None:
        hooks.attempt("compile", compiler.install, watch, hooks, loop.forwards)

    after_import("torch._dynamo", watch_compiler)

    def before_fork() -> None:
        # A child that inherits the running profiler aborts as it exits.
        hooks.attempt("window", loop.window.close)
        # Python 3.12 warns of a fork that finds a second thread. The next step restarts it.
        watch.sampler.stop()

    patches.on_fork(before_fork, lambda: hooks.attempt("fork", loop.restart_in_child))
    return loop
