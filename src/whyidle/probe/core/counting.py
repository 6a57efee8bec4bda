"""Counts the samples and real tokens in a batch, in whichever library's arrays it comes."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, Callable, List, Optional

from .padding import Leaf, RealTokens, find_real_tokens, is_token_ids
from .steps import Counts

MOST_LEAVES = 32
MOST_COLUMNS = 8
MOST_DEPTH = 4
# A batch without padding says little about the next one, so look again a few times.
BATCHES_SEARCHED = 8
SEARCH_AGAIN_EVERY = 64


def _has_shape(value: Any) -> bool:
    return hasattr(value, "shape")


def is_numpy(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def named_leaves(
    value: Any, is_array: Callable[[Any], bool] = _has_shape, name: str = "", depth: int = 0
) -> List[Leaf]:
    if is_array(value):
        return [(name, value)]
    if depth >= MOST_DEPTH:
        return []
    items: Any = ()
    if isinstance(value, (tuple, list)):
        items = zip(getattr(value, "_fields", None) or [name] * MOST_COLUMNS, value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif not depth:
        items, depth = getattr(value, "__dict__", {}).items(), MOST_DEPTH
    leaves: List[Leaf] = []
    for key, item in items:
        if len(leaves) < MOST_LEAVES:
            leaves += named_leaves(item, is_array, str(key), depth + 1)
    return leaves


class TokenCounter:
    def __init__(self) -> None:
        self._real_tokens: Optional[RealTokens] = None
        self._leaf_count = self._batches = 0

    @property
    def has_found_padding(self) -> bool:
        return self._real_tokens is not None

    def count(self, samples: int, readable: List[Leaf]) -> Counts:
        """Count tokens in those of a batch's arrays that can be read without a device sync."""
        if not readable:
            return Counts(samples)
        self._batches += 1
        if len(readable) != self._leaf_count:
            self._leaf_count, self._real_tokens = len(readable), None
        if self._real_tokens is None and (
            self._batches <= BATCHES_SEARCHED or self._batches % SEARCH_AGAIN_EVERY == 0
        ):
            self._real_tokens = find_real_tokens(readable)
        if self._real_tokens is not None:
            return Counts(samples, *self._real_tokens(readable))
        for _, first in [leaf for leaf in readable if len(leaf[1].shape) > 1][:1]:
            if is_token_ids(first.shape, first.dtype):
                return Counts(samples, *[first.shape[0] * first.shape[1]] * 2)
        return Counts(samples)

    def count_batch(self, batch: Any) -> Counts:
        """Count a batch whose first axis is known to run over the samples."""
        leaves = [leaf for leaf in named_leaves(batch) if len(leaf[1].shape)]
        readable = [leaf for leaf in leaves if is_numpy(leaf[1])]
        return self.count(int(leaves[0][1].shape[0] or 0), readable) if leaves else Counts()


def count_samples(batch: Any, shapes: List[Any], batch_size: Optional[int]) -> int:
    """Count a batch's samples from the shapes of its arrays, whose first axis may be time."""
    if not shapes:
        return _count_objects(batch, batch_size)
    first = shapes[0]
    if any(shape[0] == batch_size for shape in shapes):  # Boxes or nodes may come first.
        return batch_size or 0
    if isinstance(batch, list) and (len(batch) == batch_size or len(batch) > MOST_COLUMNS):
        return len(batch)  # A list of examples that was never stacked.
    largest = max(shapes, key=lambda shape: functools.reduce(operator.mul, shape))
    if len(largest) == 4 and len(first) < 3 and largest[0] <= (batch_size or largest[0]):
        return int(largest[0])  # Detection batches may list boxes first.
    # Labels and lengths have one entry a sample, whichever axis the sequences put first.
    for shape in shapes[1:]:
        if len(shape) == 1 and shape[0] in first[:2] and shape[0] <= (batch_size or shape[0]):
            return int(shape[0])
    if batch_size and (first[0] > batch_size or batch_size in first[:2]):
        return batch_size
    return int(first[0])


def _count_objects(batch: Any, batch_size: Optional[int]) -> int:
    """Count a batch without arrays: a list of examples, or columns of them."""
    if isinstance(batch, Mapping):
        batch = tuple(batch.values())
    if is_numpy(batch):
        return len(batch) if batch.ndim else 0
    if not isinstance(batch, (tuple, list)) or not batch:
        return batch_size or 0
    first = batch[0]
    is_column = isinstance(first, (tuple, list)) or bool(getattr(first, "ndim", None))
    if is_column and len(batch) != batch_size and len(batch) <= 4:
        return min(len(first), batch_size or len(first))
    return len(batch)
