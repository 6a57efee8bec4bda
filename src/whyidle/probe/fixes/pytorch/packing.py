"""Takes a batch apart into a pickle and its tensors' memory, and builds it again just as it was."""

import io
import pickle
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch

from ..speculation.dependencies import Dependencies, Inspected, inspect_plain
from ..speculation.memory import InexactError, bytes_at

HOLDS_THE_DATASETS = "a batch holds the dataset's own objects, which training may then change"


def inspect_tensor(value: Any) -> Inspected:
    if isinstance(value, torch.Generator):
        return (lambda: value.get_state().tolist()), (0, 0)
    if not isinstance(value, torch.Tensor):
        return None
    if not _is_plain_memory(value):
        return (lambda: value._version), (0, 0)
    storage = value.untyped_storage()
    start = storage.data_ptr()
    return (lambda: (value.data_ptr(), value.shape, value.stride())), (start, start + len(storage))


def _is_plain_memory(tensor: Any) -> bool:
    return bool(tensor.device.type == "cpu" and tensor.layout is torch.strided) and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    )


def _memory_of(storage: Any) -> Any:
    return bytes_at(storage.data_ptr(), storage.data_ptr() + len(storage))


class Packed(pickle.Pickler):
    """With `by_value`, equal batches give equal pickles, however their parts are shared."""

    def __init__(
        self, batch: Any, source: Optional[Dependencies] = None, by_value: bool = False
    ) -> None:
        stream = io.BytesIO()
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.fast = by_value
        self._source = source
        self._storages: Dict[int, Tuple[int, Any]] = {}
        self._tensors: Dict[int, Tuple[int, Any]] = {}
        self.dump(batch)
        self.pickled = stream.getvalue()
        self.buffers = [_memory_of(storage) for _, storage in self._storages.values()]

    def equals(self, other: "Packed") -> bool:
        pairs = zip(self.buffers, other.buffers)
        return self.pickled == other.pickled and all(a.raw == b.raw for a, b in pairs)

    def persistent_id(self, value: Any) -> Any:
        if self._source and id(value) in self._source.mutable:
            raise InexactError(HOLDS_THE_DATASETS)
        is_tensor = isinstance(value, torch.Tensor)
        if not (is_tensor or hasattr(type(value), "__array_interface__")):
            return None
        _, extent = inspect_tensor(value) or inspect_plain(value) or (None, (0, 0))
        if self._source and self._source.buffers.overlaps(*extent):
            raise InexactError(HOLDS_THE_DATASETS)
        if not is_tensor:
            if extent[1] and not value.flags.forc:
                raise InexactError("a batch holds an array whose layout a copy would lose")
            return None
        if value.requires_grad or value.device.type != "cpu":
            raise InexactError("a batch is built on a GPU, or with gradients")
        if type(value) is not torch.Tensor or vars(value) or not _is_plain_memory(value):
            return None
        storage = value.untyped_storage()
        place, _ = self._storages.setdefault(storage._cdata, (len(self._storages), storage))
        number, _ = self._tensors.setdefault(id(value), (len(self._tensors), value))
        return (
            number,
            place,
            value.dtype,
            value.storage_offset(),
            tuple(value.shape),
            value.stride(),
        )


class Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, sizes: List[int], read_into: Callable[[Any], None]) -> None:
        super().__init__(io.BytesIO(pickled))
        flat = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
        self._storages = [each.untyped_storage() for each in flat]
        self._tensors: Dict[int, Any] = {}
        for each in self._storages:
            read_into(_memory_of(each))

    def persistent_load(self, fields: Any) -> Any:
        number, place, dtype, *layout = fields
        if number not in self._tensors:
            empty = torch.empty(0, dtype=dtype, device="cpu")
            self._tensors[number] = empty.set_(self._storages[place], *layout)
        return self._tensors[number]
