"""The adapter for PyTorch."""

import os
from typing import TYPE_CHECKING, Any, Optional, Tuple

from ...core import patches, ranks
from ...core.imports import after_import
from ...core.loop import Loop
from ...core.patches import Interceptor, lasting
from . import compiler, ports
from .runtime import PyTorch

if TYPE_CHECKING:
    from ...probe import Probe


def install(torch: Any, probe: "Probe") -> None:
    loop = probe.loop("torch")
    watch = loop.watch
    watch.process.add_framework(os.path.dirname(torch.__file__))
    watch.hooks.is_compiling = compiler.is_dynamo_compiling
    runtime = watch.runtime = PyTorch(loop)
    runtime.install()
    watch.time("checkpoint", torch, "save")
    # pickle finds a function by its home module.
    lasting.replace(torch.serialization, "save", torch.save)
    watch.time("allocator", torch.cuda, "empty_cache")
    empty_cache = Interceptor()
    lasting.replace(torch.cuda, "empty_cache", empty_cache.wrap(torch.cuda.empty_cache))
    lasting.replace(torch.cuda.memory, "empty_cache", torch.cuda.empty_cache)
    if loop.plan.ports and torch.distributed.is_available():
        ports.move(loop.plan.ports)
    if loop.plan.fixes or loop.plan.trial:
        _install_fixes(loop, runtime, empty_cache)

    def process_group() -> Optional[Tuple[int, int]]:
        group = torch.distributed
        is_ready = group.is_available() and group.is_initialized()
        return (group.get_rank(), group.get_world_size()) if is_ready else None

    lasting.append(ranks.process_groups, process_group)
    after_import("torch._dynamo", runtime.watch_compiler)
    # A child that inherits the running profiler aborts as it exits.
    patches.on_fork(loop.window.close, lambda: None)


def _install_fixes(loop: Loop, runtime: PyTorch, empty_cache: Interceptor) -> None:
    from ...fixes.pytorch import registry
    from .blocks import BlockHooks
    from .trial import TrialHooks

    job, source = registry.install(loop, runtime, empty_cache)
    if loop.trial is not None and loop.plan.is_sandboxed:
        loop.trial.use(TrialHooks(loop.watch, loop.log, runtime, job.roots, source))
    elif loop.trial is not None:
        runtime.loaders.reads_options = True  # The cache needs the length of an epoch.
        loop.trial.use(BlockHooks(runtime.loaders, source, loop.watch.steps))
