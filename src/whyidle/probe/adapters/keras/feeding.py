"""Counts what `fit` trains on, where the batches themselves never pass through Python's hands."""

import importlib
import inspect
from typing import TYPE_CHECKING, Any, Dict, Iterator, Optional, cast

from ...core.counting import TokenCounter, is_numpy, named_leaves
from ...core.patches import Patches
from ...core.steps import Counts
from ..graph_runtime import Calls

if TYPE_CHECKING:
    from ..tensorflow.runtime import TensorFlow

DEFAULT_BATCH_SIZE = 32
ROWS_COUNTED = 4096


def tensorflow_of(calls: Optional[Calls]) -> "TensorFlow":
    assert calls is not None
    return cast("TensorFlow", calls.runtimes["tensorflow"])


def kind_of(x: Any) -> str:
    bases = {each.__name__ for each in type(x).__mro__}
    if bases & {"DatasetV2", "DistributedDatasetInterface"}:
        return "tf.data"
    if "DataLoader" in bases:
        return "DataLoader"
    if bases & {"PyDataset", "Sequence"} and hasattr(x, "on_epoch_end"):
        return "PyDataset"
    return "generator" if hasattr(x, "__next__") else "arrays"


def shapes_of(dataset: Any) -> Any:
    specs = importlib.import_module("tensorflow").nest.flatten(dataset.element_spec)
    return [each.shape for each in specs]


def has_one_shape(dataset: Any) -> bool:
    """Whether all examples of a tf.data dataset are alike in shape, so that it can be rebatched."""
    return all(shape[1:].is_fully_defined() for shape in shapes_of(dataset))


class Feeding:
    def __init__(self, calls: Calls, arguments: Dict[str, Any]) -> None:
        """Read what `fit` is given. A generator among the arguments gets a stand-in."""
        x: Any = arguments.get("x", arguments.get("generator"))
        self.kind = kind_of(x)
        self.batch_size: Optional[int] = None
        self.examples: Optional[int] = None
        self.workers = int(arguments.get("workers") or getattr(x, "workers", 1) or 0)
        self._tokens = TokenCounter()
        self._latest: Any = None
        self._rows = Counts()
        self._mean_size = 0.0
        self._patches = Patches()
        if self.kind == "arrays":
            self._read_arrays(x, arguments)
        elif self.kind == "DataLoader":
            self.batch_size = x.batch_size
        elif self.kind == "tf.data":
            pipelines = tensorflow_of(calls).pipelines
            pipeline = pipelines.training = pipelines.describe(getattr(x, "_original_dataset", x))
            self.batch_size, self.examples = pipeline.batch_size or None, pipeline.examples
            self._mean_size = pipeline.mean_batch_size
        elif self.kind == "PyDataset":
            self._follow_items(x)
        elif inspect.isgenerator(x):
            arguments["x" if "x" in arguments else "generator"] = self._followed(x)

    def _read_arrays(self, x: Any, arguments: Dict[str, Any]) -> None:
        leaves = named_leaves(x)
        if not leaves:
            return
        self.examples = int(leaves[0][1].shape[0] * (1 - (arguments.get("validation_split") or 0)))
        steps = arguments.get("steps_per_epoch")
        default = -(-self.examples // steps) if steps and self.examples else DEFAULT_BATCH_SIZE
        self.batch_size = int(arguments.get("batch_size") or default)
        stride = max(self.examples // ROWS_COUNTED, 1)
        some = [(name, a[::stride]) for name, a in leaves if is_numpy(a)]
        self._rows = self._tokens.count(len(some[0][1]), some) if some else Counts()

    def _followed(self, generator: Any) -> Iterator[Any]:
        for self._latest in generator:
            yield self._latest

    def _follow_items(self, dataset: Any) -> None:
        kind: Any = next(each for each in type(dataset).__mro__ if "__getitem__" in vars(each))
        original, wanted = vars(kind)["__getitem__"], id(dataset)

        def __getitem__(instance: Any, index: Any) -> Any:
            batch = original(instance, index)
            if id(instance) == wanted:
                self._latest = batch
            return batch

        self._patches.replace(kind, "__getitem__", __getitem__)

    def close(self) -> None:
        self._patches.undo()

    def count(self, first_batch: int, batches: int) -> Counts:
        """Count these batches. Of a stream, the one that was built last stands for them."""
        if self._latest is not None:
            one = self._tokens.count_batch(self._latest)
            return Counts(one.samples * batches, one.tokens * batches, one.positions * batches)
        if self._mean_size:
            return Counts(round(self._mean_size * batches))
        samples = (self.batch_size or 0) * batches
        if self.examples and self.batch_size:
            left = self.examples - first_batch * self.batch_size
            samples = min(samples, left) if left > 0 else samples
        rows = self._rows
        scale = samples / rows.samples if rows.samples else 0
        return Counts(samples, round(rows.tokens * scale), round(rows.positions * scale))
