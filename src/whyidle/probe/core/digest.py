"""A quick checksum of a sample or a batch, which is the same in every process."""

import zlib
from collections.abc import Mapping
from typing import Any, List

MOST_PARTS = 200
MOST_DEPTH = 5
MOST_VALUES = 1024


def digest(value: Any) -> int:
    parts: List[bytes] = []
    _gather(value, parts, 0)
    return zlib.crc32(b"|".join(parts))


def _gather(value: Any, parts: List[bytes], depth: int) -> None:
    if len(parts) >= MOST_PARTS or depth > MOST_DEPTH:
        return
    if value is None or isinstance(value, (int, float, str, bytes)):
        parts.append(repr(value).encode())
    elif hasattr(value, "shape") and hasattr(value, "reshape"):
        parts.append(repr(tuple(value.shape)).encode() + _some_values(value))
    elif isinstance(value, Mapping):
        _gather(list(value.values()) if len(value) <= MOST_PARTS else len(value), parts, depth)
    elif isinstance(value, (list, tuple)):
        parts.append(b"%d" % len(value))
        for item in value[:MOST_PARTS]:
            _gather(item, parts, depth + 1)
    else:
        _gather(getattr(value, "__dict__", None), parts, depth + 1)


def _some_values(array: Any) -> bytes:
    # Reading a tensor that is on a GPU would make the host wait for it.
    if getattr(array, "is_cuda", False) or getattr(array, "is_sparse", False):
        return b""
    flat = array.reshape(-1)
    # An odd stride, so that it does not fall into step with the rows.
    chosen = flat[:: len(flat) // MOST_VALUES | 1]
    try:
        plain = chosen.detach().numpy() if hasattr(chosen, "detach") else chosen
        return b"" if plain.dtype.hasobject else bytes(plain.tobytes())
    except (TypeError, RuntimeError):  # A type that NumPy lacks, or no NumPy.
        return repr(chosen.tolist()).encode()
