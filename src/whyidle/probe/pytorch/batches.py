"""Counts the samples and real tokens in a batch. It reads values on the CPU only: no syncs."""

from collections.abc import Mapping
from typing import Any, List, Optional, Tuple

import torch

from ..watch import Counts
from .padding import Leaf, RealTokens, find_real_tokens, is_token_ids

MOST_LEAVES = 32
MOST_COLUMNS = 8
# A batch without padding says little about the next one, so look again a few times.
BATCHES_SEARCHED = 8
SEARCH_AGAIN_EVERY = 64


class BatchCounter:
    def __init__(self) -> None:
        self.saw_tensors = False
        self._real_tokens: Optional[RealTokens] = None
        self._leaf_count = 0
        self._batches = 0

    def count(self, batch: Any, batch_size: Optional[int]) -> Counts:
        leaves = leaves_of(batch)
        self.saw_tensors = bool(leaves)
        if not leaves:
            return Counts(_count_objects(batch, batch_size))
        self._batches += 1
        shapes = [tensor.shape for _, tensor in leaves]
        samples = _count_samples(batch, shapes, batch_size)
        if len(leaves) != self._leaf_count:
            self._leaf_count, self._real_tokens = len(leaves), None
        if self._real_tokens is None and (
            self._batches <= BATCHES_SEARCHED or self._batches % SEARCH_AGAIN_EVERY == 0
        ):
            self._real_tokens = find_real_tokens(leaves)
        if self._real_tokens is not None:
            return Counts(samples, *self._real_tokens(leaves))
        first = leaves[0][1]
        if is_token_ids(first) and not first.is_cuda:
            return Counts(samples, first.numel(), first.numel())
        return Counts(samples)


def is_single_sample(args: Tuple[Any, ...]) -> bool:
    if not args or type(args[0]) is not torch.Tensor:
        return False
    first = args[0]
    if first.dim() == 1:
        return first.is_contiguous()  # A column of a batch is one time step of every sample.
    return first.dim() == 0 or first.shape[0] == 1


def leaves_of(batch: Any) -> List[Leaf]:
    leaves: List[Leaf] = []
    _flatten(batch, "", leaves, 0)
    return leaves


def _flatten(value: Any, name: str, leaves: List[Leaf], depth: int) -> None:
    if isinstance(value, torch.Tensor):
        if value.dim() and not getattr(value, "is_nested", False):
            leaves.append((name, value))
    elif depth < 3 and len(leaves) < MOST_LEAVES:
        if isinstance(value, (tuple, list)):
            names = getattr(value, "_fields", None)
            for index, item in enumerate(value[:MOST_COLUMNS]):
                _flatten(item, names[index] if names else name, leaves, depth + 1)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                _flatten(item, str(key), leaves, depth + 1)
        elif depth == 0:
            for key, item in getattr(value, "__dict__", {}).items():
                _flatten(item, key, leaves, 3)


def _count_objects(batch: Any, batch_size: Optional[int]) -> int:
    """A batch with no tensors: a list of examples, or columns of them."""
    if isinstance(batch, Mapping):
        batch = tuple(batch.values())
    if type(batch).__name__ == "ndarray":
        return len(batch) if batch.ndim else 0
    if not isinstance(batch, (tuple, list)) or not batch:
        return batch_size or 0
    first = batch[0]
    is_column = isinstance(first, (tuple, list)) or bool(getattr(first, "ndim", None))
    if is_column and len(batch) != batch_size and len(batch) <= 4:
        return min(len(first), batch_size or len(first))
    return len(batch)


def _count_samples(batch: Any, shapes: List[Any], batch_size: Optional[int]) -> int:
    first = shapes[0]
    if first[0] == batch_size:
        return int(first[0])
    if isinstance(batch, list) and (len(batch) == batch_size or len(batch) > MOST_COLUMNS):
        return len(batch)  # A list of examples that was never stacked.
    # Labels and lengths have one entry a sample, whichever axis the sequences put first.
    for shape in shapes[1:]:
        if len(shape) == 1 and shape[0] in first[:2]:
            return int(shape[0])
    if batch_size and (first[0] > batch_size or batch_size in first[:2]):
        return batch_size
    return int(first[0])
