"""A file or standard input, unpacked as it is read, within limits."""

import bz2
import contextlib
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from whyidle.model.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 2**20
LARGEST_UNPACKED_BYTES = 16 * 2**30
# For the formats that must be held whole.
LARGEST_HELD_BYTES = 2**30
# Real traces shrink 10 to 30 times under gzip, and a few times more under xz.
MOST_SHRINKAGE = 250
LEAST_JUDGED_BYTES = 2**26
# By their first bytes.
COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}


class Source:
    def __init__(self, file: IO[bytes], path: Path | None, on_read: Callable[[int], None]) -> None:
        self._file = _Counted(file)
        self._on_read = on_read
        self._unpacked_bytes = 0
        packed = io.BufferedReader(self._file)
        magic = packed.peek(8)
        unpack = next((way for start, way in COMPRESSIONS.items() if magic.startswith(start)), None)
        self.plain_path = None if unpack else path
        self._stream: IO[bytes] = unpack(packed) if unpack else packed
        self.head = self._next_chunk()

    def _next_chunk(self) -> bytes:
        try:
            chunk = self._stream.read(CHUNK_BYTES)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise InputError(
                f"is a cut or damaged compressed file ({error}). Copy it again."
            ) from error
        self._unpacked_bytes += len(chunk)
        refuse_bomb(self._unpacked_bytes, self._file.read_bytes)
        self._on_read(self._file.read_bytes)
        return chunk

    def chunks(self) -> Iterator[bytes]:
        yield self.head
        while chunk := self._next_chunk():
            yield chunk

    def whole(self) -> bytes:
        if self.plain_path:
            _refuse_over(LARGEST_HELD_BYTES, self.plain_path.stat().st_size)
        held = io.BytesIO()
        for chunk in self.chunks():
            _refuse_over(LARGEST_HELD_BYTES, held.tell() + held.write(chunk) - len(chunk))
        return held.getvalue()


class _Counted(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.read_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        self.read_bytes += count
        return count


def refuse_bomb(unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(LEAST_JUDGED_BYTES, MOST_SHRINKAGE * packed_bytes):
        raise InputError(f"is over {MOST_SHRINKAGE} times as large unpacked, as no trace is.")
    _refuse_over(LARGEST_UNPACKED_BYTES, unpacked_bytes)


def _refuse_over(limit_bytes: int, size_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise InputError(f"is over {limit_bytes / 2**30:g} GiB unpacked. Profile fewer steps.")


def of_bytes(content: bytes) -> Source:
    return Source(io.BytesIO(content), None, lambda _: None)


@contextlib.contextmanager
def opened(path: Path, on_read: Callable[[int], None] = lambda _: None) -> Iterator[Source]:
    """`on_read` gets how many of the file's own bytes have been read."""
    try:
        if str(path) == "-":
            yield Source(sys.stdin.buffer, None, on_read)
            return
        _refuse_over(LARGEST_UNPACKED_BYTES, path.stat().st_size)
        with path.open("rb") as file:
            yield Source(file, path if path.is_file() else None, on_read)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from error
