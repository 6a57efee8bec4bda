"""Counts what is in a batch of tensors. It reads values on the CPU only: no syncs."""

from typing import Any, List, Optional, Tuple

import torch

from ...core.counting import TokenCounter, count_samples, named_leaves
from ...core.padding import Leaf
from ...core.watch import Counts


class BatchCounter:
    def __init__(self) -> None:
        self.saw_tensors = False
        self._tokens = TokenCounter()

    def count(self, batch: Any, batch_size: Optional[int]) -> Counts:
        leaves = leaves_of(batch)
        self.saw_tensors = bool(leaves)
        samples = count_samples(batch, [tensor.shape for _, tensor in leaves], batch_size)
        is_readable = all(_is_readable(tensor) for _, tensor in leaves)
        return self._tokens.count(samples, leaves if is_readable else [])


def leaves_of(batch: Any) -> List[Leaf]:
    tensors = named_leaves(batch, lambda value: isinstance(value, torch.Tensor))
    return [leaf for leaf in tensors if leaf[1].dim() and not getattr(leaf[1], "is_nested", False)]


def _is_readable(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.device.type != "cpu":
        return False
    try:
        return bool(tensor.data_ptr())  # Sparse tensors and those under vmap have no memory.
    except RuntimeError:
        return False


def is_single_sample(args: Tuple[Any, ...]) -> bool:
    if not args or type(args[0]) is not torch.Tensor:
        return False
    first = args[0]
    if first.dim() == 1:
        return first.is_contiguous()  # A column of a batch is one time step of every sample.
    return first.dim() == 0 or first.shape[0] == 1
