"""Fixes for tf.data and for forced eager mode, which hold with or without Keras."""

import sys
from typing import Any, Dict, Optional

from ..adapters.graph_runtime import Calls
from ..core.fix import Fix
from ..core.transparent import wraps

NO_DATASET = "training reads no tf.data dataset"


def _dataset_class() -> Any:
    return sys.modules["tensorflow.python.data.ops.dataset_ops"].DatasetV2


class FromStart(Fix[Calls]):
    """Changes how something is built, and so cannot be switched in a running job."""

    waits_for_first_step = False
    changed = False

    def can_switch(self) -> bool:
        return False


class ParallelMaps(FromStart):
    """Runs each of the job's maps on several threads, in the same order as before."""

    def apply(self) -> None:
        original = _dataset_class().map

        @wraps(original)
        def parallel(dataset: Any, map_func: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code.co_filename
            # TensorFlow maps over its own generators, which must not run twice at once.
            is_the_jobs = not caller.startswith(self.watch.process.framework_folders)
            if is_the_jobs and not args and kwargs.get("num_parallel_calls") is None:
                kwargs.pop("synchronous", None)
                kwargs["num_parallel_calls"] = max(int(self.value), 1)
                self.changed = True
                self.note_line()
            return original(dataset, map_func, *args, **kwargs)

        self.patches.replace(_dataset_class(), "map", parallel)

    def obstacle(self) -> Optional[str]:
        return None if self.changed else "the job has no map that runs one call at a time"


class Prefetch(FromStart):
    def apply(self) -> None:
        original = _dataset_class().__iter__

        @wraps(original)
        def prefetching(dataset: Any) -> Any:
            if self.watch.spans.is_training_thread() and not self.job.inside:
                dataset, self.changed = dataset.prefetch(int(self.value)), True
                self.note_line()
            return original(dataset)

        self.patches.replace(_dataset_class(), "__iter__", prefetching)

    def obstacle(self) -> Optional[str]:
        return None if self.changed else NO_DATASET


class DebugOff(FromStart):
    def apply(self) -> None:
        config = sys.modules["tensorflow"].config

        def held_off(run_eagerly: bool) -> None:
            if run_eagerly:
                self.changed, self.stack = True, self.watch.stacks.here()

        for name in ("run_functions_eagerly", "experimental_run_functions_eagerly"):
            if hasattr(config, name):
                self.patches.replace(config, name, held_off)

    def obstacle(self) -> Optional[str]:
        return None if self.changed else "the job turns no debug switch on"


FIXES: Dict[str, Any] = {"workers": ParallelMaps, "prefetch": Prefetch, "debug": DebugOff}
