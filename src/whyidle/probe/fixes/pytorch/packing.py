"""Takes a batch apart into a pickle and its tensors' memory, and builds it again just as it was."""

import io
import pickle
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch

from ..speculation.dependencies import Dependencies, Inspected, inspect_plain
from ..speculation.memory import Extent, InexactError, bytes_at

ATOMS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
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
        self._arrays: Dict[int, Any] = {}
        self._extents: Dict[int, Extent] = {}  # By array or storage.
        self.dump(batch)
        extents = sorted(each for each in self._extents.values() if each[0] < each[1])
        if any(later[0] < earlier[1] for earlier, later in zip(extents, extents[1:])):  # noqa: RUF007
            raise InexactError("a batch holds arrays that share memory, which a copy would part")
        self.pickled = stream.getvalue()
        self.buffers = [_memory_of(storage) for _, storage in self._storages.values()]

    def to_bytes(self) -> bytes:
        return b"".join([self.pickled, *self.buffers])

    def equals(self, other: "Packed") -> bool:
        pairs = zip(self.buffers, other.buffers)
        return self.pickled == other.pickled and all(a.raw == b.raw for a, b in pairs)

    def persistent_id(self, value: Any) -> Any:
        if self._source and id(value) in self._source.mutable:
            raise InexactError(HOLDS_THE_DATASETS)
        if self.fast and type(value).__module__ == "tokenizers":  # Its pickle has a random order.
            return getattr(value, "ids", None)
        is_tensor = isinstance(value, torch.Tensor)
        if not (is_tensor or hasattr(type(value), "__array_interface__")):
            return None
        _, extent = inspect_tensor(value) or inspect_plain(value) or (None, (0, 0))
        if self._source and self._source.buffers.overlaps(*extent):
            raise InexactError(HOLDS_THE_DATASETS)
        if not is_tensor:
            return self._array_id(value, extent) if extent[1] else None
        if value.requires_grad or value.device.type != "cpu":
            raise InexactError("a batch is built on a GPU, or with gradients")
        if type(value) is not torch.Tensor or vars(value) or not _is_plain_memory(value):
            return None
        storage = value.untyped_storage()
        self._extents[storage._cdata] = extent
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

    def _array_id(self, array: Any, extent: Extent) -> Any:
        """A pickle keeps only the layouts of C and Fortran."""
        self._arrays[id(array)], self._extents[id(array)] = array, extent
        if array.flags.forc:
            return None
        axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        if not array.transpose(axes).flags.c_contiguous:
            raise InexactError("a batch holds an array whose layout a copy would lose")
        return [array.transpose(axes).copy(), sorted(range(array.ndim), key=axes.__getitem__)]


class Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, sizes: List[int], read_into: Callable[[Any], None]) -> None:
        super().__init__(io.BytesIO(pickled))
        flat = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
        self._storages = [each.untyped_storage() for each in flat]
        self._tensors: Dict[int, Any] = {}
        for each in self._storages:
            read_into(_memory_of(each))

    def persistent_load(self, fields: Any) -> Any:
        if isinstance(fields, list):
            return fields[0].transpose(fields[1])
        number, place, dtype, *layout = fields
        if number not in self._tensors:
            empty = torch.empty(0, dtype=dtype, device="cpu")
            self._tensors[number] = empty.set_(self._storages[place], *layout)
        return self._tensors[number]
