"""Changes that are applied inside the job. A new fix is one class and one line in FIXES."""

import inspect
import weakref
from typing import Any, List, Optional, Tuple

from torch.utils.data import DataLoader

from ...fix import FixSet
from ...plan import Plan
from ...tidying import Collections
from ...transparent import wraps
from ..identity import Identities, Identity, options_of
from .bucketing import Bucketing, TokenBudget
from .compiling import Compile
from .fused import FusedOptimizer
from .graphing import CudaGraph
from .loading import BatchSize, LoaderFix, PersistentWorkers, PinMemory, Prefetch, Workers
from .precision import Autocast
from .roots import Roots
from .switches import CudnnBenchmark, DebugOff, EmptyCache, Tf32, Threads

# In the order of application: prefetch needs workers, and autocast goes around compiled code.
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


class Fixes(FixSet):
    def __init__(self, loop: Any, plan: Plan) -> None:
        super().__init__(loop, plan)
        self.roots = Roots(loop)
        self._identity_of: Any = weakref.WeakKeyDictionary()
        self._target: Optional[Identity] = plan.loader
        self._identities = Identities()

    def install(self) -> None:
        self.offer(FIXES)
        self._loop.loaders.read_options = lambda each: options_of(each, self._identity_of.get(each))
        DataLoader.__init__ = self._rebinding(DataLoader.__init__)  # type: ignore[method-assign]

    def _rebinding(self, original: Any) -> Any:
        names = list(inspect.signature(original).parameters)[1:]

        @wraps(original)
        def build(loader: Any, *args: Any, **kwargs: Any) -> None:
            arguments = dict(zip(names, args), **kwargs)
            if "dataset" not in arguments:
                return original(loader, *args, **kwargs)  # type: ignore[no-any-return]
            identity = self._identities.note(arguments)
            chosen = self._fixes_for(identity)
            attempt = self._loop.hooks.attempt
            changes = [attempt(name, fix.rebind, arguments) for name, fix in chosen]
            original(loader, **arguments)
            self._identity_of[loader] = identity
            for (name, fix), changed in zip(chosen, changes):
                if not fix.reached:
                    fix.reached, fix.stack = True, self._loop.watch.here()
                fix.changed = attempt(name, fix.after_building, loader) or changed or fix.changed
            return None

        return build

    def _fixes_for(self, identity: Identity) -> List[Tuple[str, LoaderFix]]:
        fixes = [(name, fix) for name, fix in self.chosen if isinstance(fix, LoaderFix)]
        if self._target is not None:
            return fixes if identity == self._target else []
        return [each for each in fixes if identity["shuffled"] or not each[1].changes_batches]

    def after_first_step(self) -> None:
        super().after_first_step()
        self._loop.hooks.attempt("fix", self.roots.wrap)
