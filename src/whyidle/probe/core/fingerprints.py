"""A few figures of each step's batches, loss, outputs and weights, for `compare`."""

import contextlib
import functools
import importlib
import os
import sys
import zlib
from typing import Any, Callable, Dict, List, Optional, Tuple

from .clock import now_ns
from .counting import is_numpy, named_leaves
from .spans import Spans

BATCH_ROW_VALUES, OUTPUT_ROW_VALUES = 1024, 32
# Reading an array that a graph runtime has yet to compute would wait for it, so it is held on to.
LARGEST_HELD_VALUES = 2**18
MOST_OUTPUTS, MOST_OUTPUT_ROWS = 5000, 2**20  # In one block.
WEIGHT_TENSORS, WEIGHT_VALUES = 64, 256
EARLY_CALLS = 5  # Until rounding has had time to grow, the weights are given by value.
LARGEST = 1e12  # Stands for infinity, and a little less for NaN.
GOLDEN_ANGLE = 2.399963

Sample = Tuple[str, List[int], Any]  # An array's name, its shape, and what gives some of each row.


class Fingerprints:
    """Copies a little in each step, and computes at a block's end, where nothing is timed."""

    def __init__(self, spans: Spans) -> None:
        self.is_kept = False
        self.mixes_precision = False  # Through autocast or TF32, which can be held off.
        self.has_16_bits = False
        self.read_weights: Callable[[], List[Any]] = list
        self.read_draws: Callable[[], int] = int  # A checksum of the framework's generators.
        self.options: Dict[str, float] = {}  # The optimizer's, in the step in progress.
        self._spans = spans
        self._steps: List[Tuple[int, int, List[Any], int, Dict[str, float]]] = []
        self._batches: List[Tuple[int, List[Sample]]] = []
        self._outputs: List[Tuple[int, List[Sample]]] = []
        self._step = self._model_size = self._output_rows = 0
        self._is_full = False

    def sample(
        self, value: Any, row_values: int = BATCH_ROW_VALUES, most: Optional[int] = None
    ) -> List[Sample]:
        began_ns, leaves = now_ns(), named_leaves(value)[:most]
        samples = [(name, list(each.shape), _some_of(each, row_values)) for name, each in leaves]
        self._spans.spent["probe_ns"] += now_ns() - began_ns
        return [each for each in samples if each[2] is not None]

    def keep_batch(self, samples: List[Sample]) -> None:
        self._batches.append((self._step + 1, samples))

    def keep_output(self, output: Any, model_size: int = 0) -> None:
        """Keep what a model gave outside training, unless it is part of a larger model."""
        if not self.is_kept or model_size < self._model_size or self._is_full:
            return
        if model_size > self._model_size:
            self._model_size, self._outputs, self._output_rows = model_size, [], 0
        samples = self.sample(output, OUTPUT_ROW_VALUES, most=1)
        self._outputs.append((self._step, samples))
        self._output_rows += sum(shape[0] for _, shape, _ in samples if shape)
        if len(self._outputs) > MOST_OUTPUTS or self._output_rows > MOST_OUTPUT_ROWS:
            # Part of an evaluation cannot be compared.
            self._is_full = True
            self._outputs = [each for each in self._outputs if not 0 < each[0] == self._step]

    def end_call(self, step: int, samples: int, losses: List[Any], draws: int) -> None:
        if step <= self._step:  # What was inferred before an optimizer showed itself is void.
            self._steps, self._outputs = [], []
        self._steps.append((step, samples, losses, draws ^ self.read_draws(), self.options))
        self._step, self.options = step, {}

    def read(self, calls: int) -> Dict[str, Any]:
        """Return what has been kept since the last time, with the weights as they are."""
        weights = some_tensors([each for each in self.read_weights() if "float" in str(each.dtype)])
        values = [_numbers(_strided(each)) for each in weights]
        typed = [*weights, *(loss for step in self._steps[:1] for loss in step[2])]
        self.has_16_bits |= any("16" in str(getattr(each, "dtype", "")) for each in typed)
        result = {
            "steps": [(n, size, _sum_of(parts), *rest) for n, size, parts, *rest in self._steps],
            "batches": [(step, _sketches(samples)) for step, samples in self._batches],
            "outputs": [(step, _sketches(samples)) for step, samples in self._outputs],
            "weights_checksum": zlib.crc32(b"".join(map(bytes, values))) if values else None,
            "mixes_precision": self.mixes_precision,
            "has_16_bits": self.has_16_bits,
        }
        if calls <= EARLY_CALLS:
            pairs = zip(weights, values)
            result["weights"] = [
                (list(w.shape), "16" in str(w.dtype), v.tolist()) for w, v in pairs
            ]
            result["files"] = _own_files()
        self._steps, self._batches, self._outputs, self._output_rows = [], [], [], 0
        return result


def some_tensors(weights: List[Any]) -> List[Any]:
    return weights[:: (len(weights) - 1) // WEIGHT_TENSORS + 1 or 1]


def _strided(weight: Any) -> Any:
    values = weight.reshape(-1)
    # An odd stride, so that it does not fall into step with the rows.
    return values[:: values.shape[0] // WEIGHT_VALUES | 1]


def _some_of(array: Any, row_values: int) -> Optional[Callable[[], Any]]:
    """Return what gives the same columns of every row, as they are now."""
    with contextlib.suppress(Exception):  # Sparse, nested and symbolic arrays have no such rows.
        if hasattr(array, "detach") or is_numpy(array):  # The job may change these in place.
            columns = _columns(array if is_numpy(array) else array.detach(), row_values)
            copy = columns.copy() if is_numpy(array) else columns.clone()
            return lambda: copy
        if functools.reduce(lambda total, n: total * n, array.shape, 1) <= LARGEST_HELD_VALUES:
            return lambda: _columns(sys.modules["numpy"].asarray(array), row_values)
    return None


def _columns(array: Any, row_values: int) -> Any:
    rows = array.reshape(array.shape[0] if len(array.shape) else 1, -1)
    return rows[:, :: rows.shape[1] // row_values | 1]


def _numbers(array: Any) -> Any:
    numpy = importlib.import_module("numpy")
    on_host = array.detach().cpu().double() if hasattr(array, "detach") else array
    values = numpy.asarray(on_host).astype(float).reshape(-1).clip(-LARGEST, LARGEST)
    return numpy.where(values == values, values, LARGEST / 2)


@functools.lru_cache(maxsize=16)
def _direction(length: int) -> Any:
    numpy = importlib.import_module("numpy")
    return numpy.cos(GOLDEN_ANGLE * numpy.arange(length) ** 1.5)


def _sketches(samples: List[Sample]) -> List[Tuple[str, List[int], float, float, float]]:
    """Return each array's sum, sum of squares and one projection. Order changes only the last."""
    sketches = []
    for name, shape, read in samples:
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # Donated, or no numbers.
            values = _numbers(read())
            direction = _direction(1 << len(values).bit_length())[: len(values)]
            sums = (values, values * values, values * direction)
            total, squares, projection = (float(each.sum()) for each in sums)
            sketches.append((name, shape, total, squares, projection))
    return sketches


def _sum_of(losses: List[Any]) -> Optional[float]:
    with contextlib.suppress(RuntimeError):  # The job has given its buffer away.
        return float(sum(_numbers(each).sum() for each in losses)) if losses else None
    return None


def _own_files() -> List[str]:
    """Return the loaded source files that belong to no installed package."""
    files = (
        vars(each).get("__file__") for each in list(sys.modules.values()) if type(each) is type(os)
    )
    standard = os.path.dirname(os.__file__)
    return [n for n in files if isinstance(n, str) and "-packages" not in n and standard not in n]
