"""Fixes for tf.data and for forced eager mode, which hold with or without Keras."""

import sys
from typing import Any, Dict, Optional

from ..core.fix import Fix
from ..core.transparent import wraps

NO_DATASET = "training reads no tf.data dataset"


def _dataset_class() -> Any:
    return sys.modules["tensorflow.python.data.ops.dataset_ops"].DatasetV2


class FromStart(Fix):
    """Changes how something is built, and so cannot be turned in a running job."""

    changed = False

    def can_turn(self) -> bool:
        return False


class ParallelMaps(FromStart):
    """Their order stays as it was."""

    def install(self) -> None:
        original = _dataset_class().map

        @wraps(original)
        def parallel(dataset: Any, map_func: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code.co_filename
            # TensorFlow maps over its own generators, which must not run twice at once.
            is_the_jobs = not caller.startswith(self.loop.watch.framework_folders)
            if is_the_jobs and not args and kwargs.get("num_parallel_calls") is None:
                kwargs.pop("synchronous", None)
                kwargs["num_parallel_calls"] = max(int(self.value), 1)
                self.changed = True
                self.note_line()
            return original(dataset, map_func, *args, **kwargs)

        _dataset_class().map = parallel

    def obstacle(self) -> Optional[str]:
        return None if self.changed else "the job has no map that runs one call at a time"


class Prefetch(FromStart):
    def install(self) -> None:
        original, loop = _dataset_class().__iter__, self.loop

        @wraps(original)
        def prefetching(dataset: Any) -> Any:
            if loop.watch.is_training_thread() and not loop.calls.inside:
                dataset, self.changed = dataset.prefetch(int(self.value)), True
                self.note_line()
            return original(dataset)

        _dataset_class().__iter__ = prefetching

    def obstacle(self) -> Optional[str]:
        return None if self.changed else NO_DATASET


class DebugOff(FromStart):
    def install(self) -> None:
        config = sys.modules["tensorflow"].config

        def held_off(run_eagerly: bool) -> None:
            if run_eagerly:
                self.changed, self.stack = True, self.loop.watch.here()

        for name in ("run_functions_eagerly", "experimental_run_functions_eagerly"):
            if hasattr(config, name):
                setattr(config, name, held_off)

    def obstacle(self) -> Optional[str]:
        return None if self.changed else "the job turns no debug switch on"


FIXES: Dict[str, Any] = {"workers": ParallelMaps, "prefetch": Prefetch, "debug": DebugOff}
