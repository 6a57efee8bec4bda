"""Turns a decoder's answer into bytes and back, with its arrays' layout in memory.

Later arithmetic can depend on that layout.
"""

import pickle
import sys
from typing import Any, List

SIZE_BYTES = 8  # Of the number at the end, which tells where the description begins.


def stored(answer: Any) -> List[Any]:
    """Return each array's bytes, and then a description of the whole answer."""
    parts: List[Any] = []
    description = pickle.dumps(_described(answer, parts))
    return [*parts, description, sum(map(len, parts)).to_bytes(SIZE_BYTES, "little")]


def restored(content: memoryview) -> Any:
    start = int.from_bytes(content[-SIZE_BYTES:], "little")
    return _built(pickle.loads(content[start:]), content)


def _described(value: Any, parts: List[Any]) -> Any:
    if type(value) is tuple:
        return tuple(_described(each, parts) for each in value)
    if type(value) in (int, float):
        return value
    is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    array, numpy = value.numpy() if is_tensor else value, sys.modules["numpy"]
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if type(array) is not numpy.ndarray or not array.transpose(order).flags.c_contiguous:
        raise TypeError
    layout = {"shape": array.shape, "dtype": array.dtype.str, "strides": array.strides}
    layout["offset"] = sum(map(len, parts))
    parts.append(array.transpose(order).reshape(-1).view("uint8"))
    return {"layout": layout, "is_tensor": is_tensor}


def _built(value: Any, content: memoryview) -> Any:
    if type(value) is tuple:
        return tuple(_built(each, content) for each in value)
    if type(value) is not dict:
        return value
    array = sys.modules["numpy"].ndarray(buffer=content, **value["layout"])
    if not value["is_tensor"]:
        return array.copy("K")
    torch, strides = sys.modules["torch"], [each // array.itemsize for each in array.strides]
    view = torch.from_numpy(array)
    return torch.empty_strided(array.shape, strides, dtype=view.dtype, device="cpu").copy_(view)
