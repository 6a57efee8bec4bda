"""A quick checksum of a sample or a batch, which is the same in every process."""

import zlib
from collections.abc import Mapping
from typing import Any, List, Optional, Tuple

MOST_PARTS = 2000
MOST_DEPTH = 6
MOST_VALUES = 1024


def digest(value: Any) -> int:
    """Return a checksum of whatever can be read, which may be no more than shapes."""
    return _checksum(value)[0]


def digest_of_values(value: Any) -> Optional[int]:
    """Return a checksum, or None if any part's values cannot be read, as those on a GPU."""
    checksum, is_whole = _checksum(value)
    return checksum if is_whole else None


def _checksum(value: Any) -> Tuple[int, bool]:
    parts: List[Optional[bytes]] = []
    _gather(value, parts, 0)
    return zlib.crc32(b"|".join(filter(None, parts))), None not in parts


def _gather(value: Any, parts: List[Optional[bytes]], depth: int) -> None:
    if len(parts) >= MOST_PARTS or depth > MOST_DEPTH:
        parts.append(None)
    elif value is None or isinstance(value, (int, float, str, bytes)):
        parts.append(repr(value).encode())
    elif hasattr(value, "shape") and hasattr(value, "reshape"):
        parts += (repr(tuple(value.shape)).encode(), _some_values(value))
    elif isinstance(value, Mapping):
        _gather(list(value.values()), parts, depth)
    elif isinstance(value, (list, tuple)):
        parts.append(b"%d" % len(value))
        if value and all(isinstance(each, (int, float, str)) for each in value):
            parts.append(repr(value).encode())
        else:
            for item in value[:MOST_PARTS]:
                _gather(item, parts, depth + 1)
    elif getattr(value, "__dict__", None):
        _gather(value.__dict__, parts, depth + 1)
    else:
        parts.append(None)


def _some_values(array: Any) -> Optional[bytes]:
    # Reading a tensor that is on a GPU would make the host wait for it.
    if getattr(array, "is_cuda", False) or getattr(array, "is_sparse", False):
        return None
    flat = array.reshape(-1)
    # An odd stride, so that it does not fall into step with the rows.
    chosen = flat[:: len(flat) // MOST_VALUES | 1]
    try:
        plain = chosen.detach().numpy() if hasattr(chosen, "detach") else chosen
        return None if plain.dtype.hasobject else bytes(plain.tobytes())
    except (TypeError, RuntimeError):  # A type that NumPy lacks, or no NumPy.
        return repr(chosen.tolist()).encode()
