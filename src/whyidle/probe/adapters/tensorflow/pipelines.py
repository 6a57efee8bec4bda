"""tf.data: where each stage was written, and how long eager code waits for a batch."""

import sys
import weakref
from typing import Any, Dict, List, Optional

from ...core import records
from ...core.evaluation import Evaluation
from ...core.hooks import RAISED, Args
from ...core.stacks import NO_STACK
from ...core.steps import PLAIN
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ..graph_runtime import Calls

DATA = "tensorflow.python.data.ops."
ITERATORS = (
    (DATA + "iterator_ops", "OwnedIterator"),
    (DATA + "iterator_ops", "IteratorV2"),
    ("tensorflow.python.distribute.input_lib", "DistributedIteratorBase"),
    ("tensorflow.python.distribute.input_lib", "DistributedIterator"),
)
FETCHES = ("__next__", "get_next", "get_next_as_optional")
STAGES = ("map", "flat_map", "interleave", "filter")
MOST_STAGES = 200


class Pipeline:
    """A dataset's stages, from the consumer to the source."""

    def __init__(self) -> None:
        self.stage_stacks: List[int] = []  # Of those that run a function.
        self.has_serial_map = self.prefetches = self.draws = False
        self.batch_size: Optional[int] = None
        self.examples: Optional[int] = None  # Where an epoch's last batch may be short.

    @property
    def mean_batch_size(self) -> float:
        size, examples = self.batch_size or 0, self.examples
        return examples / -(-examples // size) if examples and size else size


class Pipelines:
    def __init__(
        self, tf: Any, watch: Watch, calls: Calls, evaluation: Evaluation, log: TrainingLog
    ) -> None:
        self.last_batch: Any = None
        self.forced_eager_at = NO_STACK
        self.training: Optional[Pipeline] = None
        self.latest = Pipeline()
        self._tf = tf
        self._watch, self._calls, self._evaluation, self._log = watch, calls, evaluation, log
        self._written_at: Any = weakref.WeakKeyDictionary()
        self._of_iterator: Any = weakref.WeakKeyDictionary()

    def install(self) -> None:
        hooks, watch = self._watch.hooks, self._watch
        dataset = sys.modules[DATA + "dataset_ops"].DatasetV2
        for name in STAGES:
            hooks.patch(
                "tf.data", dataset, name, lambda args, kwargs: [watch.stacks.here()], self._built
            )
        hooks.patch("tf.data", dataset, "__iter__", self._before_epoch, self._after_epoch)
        for module, name in ITERATORS:
            kind = getattr(sys.modules.get(module), name, None)
            for method in set(FETCHES).intersection(vars(kind) if kind else ()):
                hooks.patch("tf.data", kind, method, self._before_fetch, self._after_fetch)
        for name in ("run_functions_eagerly", "experimental_run_functions_eagerly"):
            if hasattr(self._tf.config, name):
                hooks.patch("settings", self._tf.config, name, self._before_forcing)

    def _before_forcing(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self.forced_eager_at = self._watch.stacks.here()

    def _built(self, stack: List[int], dataset: Any) -> None:
        if dataset is not RAISED and not self._watch.spans.depth:
            self._written_at[dataset] = stack[0]

    def describe(self, dataset: Any) -> Pipeline:
        pipeline = Pipeline()
        for _ in range(MOST_STAGES):
            kind = type(dataset).__name__.strip("_")
            function = getattr(dataset, "_map_func", None) or getattr(dataset, "_predicate", None)
            if function is not None:
                pipeline.stage_stacks.append(self._written_at.get(dataset, NO_STACK))
                operations = function.function.graph.get_operations()
                pipeline.draws |= any("Random" in each.type for each in operations)
            pipeline.has_serial_map |= kind == "MapDataset"
            pipeline.prefetches |= kind == "PrefetchDataset" and not pipeline.stage_stacks
            if pipeline.batch_size is None and ("Batch" in kind or "Window" in kind):
                size = getattr(dataset, "_batch_size", None)
                known = None if size is None or "Unbatch" in kind else self._constant(size)
                pipeline.batch_size = known or 0
                if known and not self._constant(getattr(dataset, "_drop_remainder", False)):
                    rows = self._tf.data.experimental.cardinality(dataset._input_dataset)
                    pipeline.examples = max(self._constant(rows) or 0, 0) or None
            inputs = dataset._inputs() if hasattr(dataset, "_inputs") else None
            if not inputs:
                break
            dataset = inputs[0]
        return pipeline

    def _constant(self, tensor: Any) -> Optional[int]:
        value = self._tf.get_static_value(tensor)
        return None if value is None else int(value)

    def _before_epoch(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        if self._watch.spans.depth or self._calls.inside:
            return None
        self.latest = self.describe(args[0])
        return self.latest, self._before_fetch(args, kwargs)

    def _after_epoch(self, token: Any, iterator: Any) -> None:
        if token[1] is not None:
            self._after_fetch(token[1], RAISED)
        if iterator is not RAISED:
            self._of_iterator[iterator] = token[0]

    def use(self, iterator: Any) -> Pipeline:
        """Take this for the iterator that training draws on, unless one is known."""
        if self.training is None:
            is_dataset = hasattr(iterator, "_inputs")
            self.training = (
                self.describe(iterator)
                if is_dataset
                else self._of_iterator.get(iterator, self.latest)
            )
        return self.training

    def _before_fetch(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        spans = self._watch.spans
        if self._calls.inside or self._evaluation.is_open or not spans.is_outermost():
            return None
        return (spans.enter(), args[0]) if self._tf.executing_eagerly() else None

    def _after_fetch(self, token: Any, batch: Any) -> None:
        watch, (entered, iterator) = self._watch, token
        end_ns, own_ns = watch.spans.leave_unclaimed(entered)
        if not watch.runtime.is_busy():
            watch.steps.input_ns += own_ns
            watch.spans.in_spans_ns += own_ns
            if watch.steps.phase != PLAIN:
                span = records.Span("input", entered[0], end_ns, own_ns, watch.stacks.here())
                watch.journal.write(span)
        if batch is not RAISED and self._calls.announced is None:
            watch.hooks.attempt_in_detail("batch", self._keep_batch, iterator, batch)

    def _keep_batch(self, iterator: Any, batch: Any) -> None:
        if not self._watch.steps.count:
            self.training = self._of_iterator.get(iterator, self.latest)
        # It is counted only if a gradient follows: an evaluation fetches too.
        self.last_batch = batch

    def facts(self) -> Dict[str, Any]:
        pipeline = self.training
        if pipeline is None:
            return {}
        if pipeline.draws:
            self._log.facts["draws"] = True
        return {
            "input_kind": "tf.data",
            "input_stages_at": pipeline.stage_stacks,
            "has_serial_map": pipeline.has_serial_map,
            "prefetches": pipeline.prefetches,
        }
