"""PyTorch's switches. A new one is one class and one line in FIXES."""

from typing import Any, Dict, Tuple, Type

from ...adapters.pytorch.runtime import PyTorch
from ...core.fix import Fix
from ...core.loop import Loop
from ...core.patches import Interceptor
from ..cache import Cache
from ..interpreter import Collections
from .batch_source import BatchSource
from .bucketing import Bucketing, TokenBudget
from .compiling import Compile
from .fused import FusedOptimizer
from .graphing import CudaGraph
from .job import TorchJob
from .kernels import ChannelsLast, FusedAttention
from .learning_rate import LrScale
from .loading import LABEL, BatchSize, LoaderFix, PersistentWorkers, PinMemory, Prefetch, Workers
from .precision import Autocast
from .roots import ModelFix, Roots
from .switches import (
    CheckpointingOff,
    CudnnBenchmark,
    DebugOff,
    EmptyCache,
    Tf32,
    Threads,
    ValidateArgs,
)
from .trimming import TrimPadding

# In the order of application: prefetch needs workers, and bucketing a batch size. Of the fixes
# around the model's call, the first is nearest to the model.
FIXES: Dict[str, Type[Fix[Any]]] = {
    "workers": Workers,
    "prefetch": Prefetch,
    "persistent_workers": PersistentWorkers,
    "pin_memory": PinMemory,
    "batch_size": BatchSize,
    "bucket": Bucketing,
    "max_tokens": TokenBudget,
    "trim_padding": TrimPadding,
    "cache": Cache,
    "checkpointing": CheckpointingOff,
    "attention": FusedAttention,
    "validate_args": ValidateArgs,
    "lr_scale": LrScale,
    "threads": Threads,
    "debug": DebugOff,
    "gc": Collections,
    "empty_cache": EmptyCache,
    "fused_optimizer": FusedOptimizer,
    "tf32": Tf32,
    "cudnn_benchmark": CudnnBenchmark,
    "compile": Compile,
    "cuda_graph": CudaGraph,
    "autocast": Autocast,
    "channels_last": ChannelsLast,
}


def install(loop: Loop, runtime: PyTorch, empty_cache: Interceptor) -> Tuple[TorchJob, BatchSource]:
    watch, plan, inference = loop.watch, loop.plan, loop.inference
    roots = Roots(watch, inference, loop.fixes, runtime.module_hook, runtime.engine)
    source = BatchSource(watch, plan, inference, loop.fixes, runtime.loaders)
    job = TorchJob(
        plan,
        inference,
        runtime.engine,
        runtime.settings,
        runtime.updates,
        runtime.loaders,
        runtime.module_hook,
        roots,
        empty_cache,
    )
    usable = [kind for name, kind in FIXES.items() if plan.may_use(name)]
    if any(issubclass(kind, (ModelFix, CheckpointingOff, FusedAttention)) for kind in usable):
        roots.search()
    if any(issubclass(kind, LoaderFix) for kind in usable):
        watch.hooks.attempt(LABEL, source.install)
    loop.fixes.offer(FIXES, job)
    return job, source
