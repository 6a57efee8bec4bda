"""PyTorch's switches. A new one is one class and one line in FIXES."""

from typing import Any

from ..interpreter import Collections
from .bucketing import Bucketing, TokenBudget
from .compiling import Compile
from .fused import FusedOptimizer
from .graphing import CudaGraph
from .job_loaders import LABEL, JobLoaders
from .loading import BatchSize, PersistentWorkers, PinMemory, Prefetch, Workers
from .precision import Autocast
from .roots import Roots
from .stand_in import StandIn, arguments_of
from .switches import CudnnBenchmark, DebugOff, EmptyCache, Tf32, Threads

# In the order of application: prefetch needs workers, and bucketing a batch size.
FIXES = {
    "workers": Workers,
    "prefetch": Prefetch,
    "persistent_workers": PersistentWorkers,
    "pin_memory": PinMemory,
    "batch_size": BatchSize,
    "bucket": Bucketing,
    "max_tokens": TokenBudget,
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
}


def install(loop: Any) -> None:
    loop.runtime.roots = None if loop.online_trial else Roots(loop)
    loop.fixes.offer(FIXES)
    if loop.plan.online is None or "workers" in loop.plan.online:
        loop.runtime.job_loaders = job_loaders = JobLoaders(loop)
        loop.runtime.stand_in = StandIn(loop, job_loaders.build)
        loop.hooks.attempt(LABEL, job_loaders.install)
    if loop.trial is not None:
        loop.runtime.loaders.read_arguments = arguments_of
