"""Counts what is in a batch of tensors. It reads values on the CPU only: no syncs."""

from typing import Any, List, Optional, Tuple

import torch

from ...core.counting import TokenCounter, count_samples, named_leaves
from ...core.padding import Leaf
from ...core.steps import Counts

MOST_SPARSE_AXES = 4  # The indices of a sparse batch can pass for padded tokens.


class BatchCounter:
    def __init__(self) -> None:
        self.saw_tensors = False
        self.is_certain = True  # Whether its tensors agree on the number of samples.
        self._tokens = TokenCounter()

    def count_call(self, args: Tuple[Any, ...]) -> Counts:
        """Count the batch among a model's arguments."""
        if is_single_sample(args) and args[0].dim() == 1 and args[0].is_floating_point():
            return Counts(1)
        return self.count(args, None) if leaves_of(args) else Counts()

    def count(self, batch: Any, batch_size: Optional[int]) -> Counts:
        leaves = leaves_of(batch)
        self.saw_tensors = bool(leaves)
        shapes = [tensor.shape for _, tensor in leaves]
        samples = count_samples(batch, shapes, batch_size)
        is_readable = all(_is_readable(tensor) for _, tensor in leaves)
        counts = self._tokens.count(samples, leaves if is_readable else [])
        agree = all(each[0] == samples for each in shapes[:2])
        is_text = self._tokens.has_found_padding and shapes[:1] and shapes[0][0] > MOST_SPARSE_AXES
        self.is_certain = bool(batch_size or agree or is_text)
        return counts


def leaves_of(batch: Any) -> List[Leaf]:
    tensors = named_leaves(batch, lambda value: isinstance(value, torch.Tensor))
    return [leaf for leaf in tensors if leaf[1].dim() and not getattr(leaf[1], "is_nested", False)]


def rows_of(args: Tuple[Any, ...]) -> int:
    first = args[0] if args and type(args[0]) is torch.Tensor else None
    first = next((each for _, each in leaves_of(args)), None) if first is None else first
    return (
        0
        if first is None
        else 1
        if first.dim() < 2 and first.is_floating_point()
        else (*first.shape, 1)[0]
    )


def bytes_of(batch: Any) -> int:
    dense = [each for _, each in leaves_of(batch) if each.layout is torch.strided]
    return sum(each.numel() * each.element_size() for each in dense)


def picture_pixels_of(batch: Any) -> Optional[int]:
    """Return the pixels that a batch has for each sample, if it holds pictures."""
    shapes = [each.shape for _, each in leaves_of(batch)]
    return sum(n[2] * n[3] for n in shapes if len(n) == 4 and n[1] in (1, 3, 4)) or None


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
