"""Turns a decoder's answer into bytes and back, with its arrays' layout in memory.

Later arithmetic can depend on that layout.
"""

import ctypes
import pickle
import sys
from typing import Any, List

from .shared_store import Stored

SIZE_BYTES = 8  # Of the first number, which is the length of the description.


def stored(answer: Any) -> List[Any]:
    """Return a description of the whole answer, and then each array's bytes."""
    parts: List[Any] = []
    description = pickle.dumps(_described(answer, parts))
    return [len(description).to_bytes(SIZE_BYTES, "little"), description, *parts]


def restored(content: Stored) -> Any:
    size = int.from_bytes(content.read(0, SIZE_BYTES), "little")
    parts: List[Any] = []
    answer = _allocated(pickle.loads(content.read(SIZE_BYTES, size)), parts)
    content.store.read_into(parts, content.start + SIZE_BYTES + size)
    return answer


def _described(value: Any, parts: List[Any]) -> Any:
    if type(value) is tuple:
        return tuple(_described(each, parts) for each in value)
    if type(value) in (int, float):
        return value
    is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    # A tensor that NumPy has seen can no longer be resized, so NumPy never sees the job's.
    array = value.detach().clone().numpy() if is_tensor else value
    if is_tensor and array.strides != tuple(n * array.itemsize for n in value.stride()):
        raise TypeError
    parts.append(_bytes_of(array))
    return [array.shape, array.dtype.str, array.strides, is_tensor]


def _allocated(value: Any, parts: List[Any]) -> Any:
    """Return an answer whose arrays are still empty, and add their bytes to `parts`."""
    if type(value) is tuple:
        return tuple(_allocated(each, parts) for each in value)
    if type(value) is not list:
        return value
    shape, dtype, strides, is_tensor = value
    answer = array = sys.modules["numpy"].ndarray(shape, dtype, strides=strides)
    if is_tensor:
        torch, strides = sys.modules["torch"], [each // array.itemsize for each in strides]
        answer = torch.empty_strided(
            shape, strides, dtype=torch.from_numpy(array).dtype, device="cpu"
        )
        parts.append((ctypes.c_char * array.nbytes).from_address(answer.data_ptr()))
    else:
        parts.append(_bytes_of(array))
    return answer


def _bytes_of(array: Any) -> Any:
    """Return a view of an array's memory, which must have no gaps."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    is_plain = type(array) is sys.modules["numpy"].ndarray
    if not (is_plain and array.transpose(order).flags.c_contiguous):
        raise TypeError
    return array.transpose(order).reshape(-1).view("uint8")
