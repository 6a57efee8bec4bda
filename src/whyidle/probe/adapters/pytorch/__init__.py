"""The adapter for PyTorch."""

import os
from typing import Any

from ...core import patches, ranks
from ...core.imports import after_import
from . import compiler
from .blocks import BlockHooks
from .runtime import PyTorch
from .trial import TrialHooks


def install(torch: Any, probe: Any) -> None:
    loop = probe.loop("torch")
    watch, hooks = loop.watch, loop.hooks
    watch.add_framework(os.path.dirname(torch.__file__))
    hooks.is_compiling = compiler.is_compiling
    runtime = loop.runtime = PyTorch(loop)
    for part in (*runtime.parts, runtime.graph_steps):
        hooks.attempt(type(part).__name__.lower(), part.install)

    hooks.time("checkpoint", torch, "save")
    # pickle finds a function by its home module.
    patches.replace(torch.serialization, "save", torch.save)
    hooks.time("allocator", torch.cuda, "empty_cache")
    patches.replace(torch.cuda.memory, "empty_cache", torch.cuda.empty_cache)
    if loop.plan is not None:
        from ...fixes.pytorch import registry

        registry.install(loop)
    if loop.trial is not None:
        loop.trial.trainer = TrialHooks(loop, runtime)
    if loop.online_trial is not None:
        loop.online_trial.trainer = BlockHooks(loop, runtime)

    def process_group() -> Any:
        group = torch.distributed
        is_ready = group.is_available() and group.is_initialized()
        return (group.get_rank(), group.get_world_size()) if is_ready else None

    def watch_compiler(_module: Any) -> None:
        hooks.attempt("compile", compiler.install, watch, hooks, runtime)

    patches.append(ranks.process_groups, process_group)
    after_import("torch._dynamo", watch_compiler)
    # A child that inherits the running profiler aborts as it exits.
    patches.on_fork(loop.window.close, lambda: None)
    patches.on_undo(runtime.forwards.disarm)
    patches.on_undo(runtime.rollouts.remove_hook)
