"""PyTorch's switches. A new one is one class and one line in FIXES."""

import inspect
import weakref
from typing import Any, Dict, List

from torch.utils.data import DataLoader

from ...adapters.pytorch.identity import Identities, options_of
from ...core.transparent import wraps
from ..interpreter import Collections
from .bucketing import Bucketing, TokenBudget
from .compiling import Compile
from .fused import FusedOptimizer
from .graphing import CudaGraph
from .loading import BatchSize, LoaderFix, PersistentWorkers, PinMemory, Prefetch, Workers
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


def _online_fixes() -> Dict[str, Any]:
    """In the user's real run, these must not change a single batch."""
    from .kept_workers import KeptWorkers
    from .read_ahead import ReadAhead
    from .staging import StagedCopies

    return {"workers": ReadAhead, "persistent_workers": KeptWorkers, "pin_memory": StagedCopies}


def install(loop: Any) -> None:
    loop.runtime.roots = None if loop.online_trial else Roots(loop)
    taken = loop.fixes.offer({**FIXES, **(_online_fixes() if loop.online_trial else {})})
    fixes = [each for each in taken if isinstance(each[1], LoaderFix)]
    identities, target, attempt = Identities(), loop.plan.loader, loop.hooks.attempt
    identity_of: Any = weakref.WeakKeyDictionary()
    loop.runtime.loaders.read_options = lambda each: options_of(each, identity_of.get(each))
    original = DataLoader.__init__
    names = list(inspect.signature(original).parameters)[1:]

    def build_with(loader: Any, arguments: Dict[str, Any], chosen: List[Any]) -> Any:
        changes = [attempt(name, fix.rebind, arguments) for name, fix in chosen]
        original(loader, **arguments)
        for (name, fix), changed in zip(chosen, changes):
            fix.reached = True
            fix.note_line()
            fix.changed = attempt(name, fix.after_building, loader) or changed or fix.changed
        return loader

    @wraps(original)
    def build(loader: Any, *args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(names, args), **kwargs)
        if "dataset" not in arguments:
            return original(loader, *args, **kwargs)
        identity = identity_of[loader] = identities.note(arguments)
        chosen = [each for each in fixes if identity["shuffled"] or not each[1].changes_batches]
        if target is not None:
            chosen = fixes if identity == target else []
        build_with(loader, arguments, chosen)
        return None

    DataLoader.__init__ = build  # type: ignore[method-assign]
    loop.runtime.stand_in = StandIn(loop, lambda *how: build_with(object.__new__(DataLoader), *how))
    if loop.trial is not None:
        loop.runtime.loaders.read_arguments = arguments_of
