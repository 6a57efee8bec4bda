"""Tells whether arrays have been written to since a fork, without reading the large ones.

After a fork, a page is shared until one side writes to it. The kernel says which are not.
"""

import bisect
import ctypes
import mmap
import os
import zlib
from typing import Iterable, List, NamedTuple, Tuple

LARGEST_READ_BYTES = 2**16
MOST_SHARED_BYTES = 2**26
PAGE = mmap.PAGESIZE
# Of the top byte of an entry in /proc/PID/pagemap.
_EXCLUSIVE, _FILE, _SWAPPED = 0x01, 0x20, 0x40
_MAY_BE_WRITTEN = bytes(
    bool(top & _SWAPPED or top & (_EXCLUSIVE | _FILE) == _EXCLUSIVE) for top in range(256)
)

Extent = Tuple[int, int]  # From one address up to another.


class InexactError(Exception):
    """Building ahead might change the result. The message says why, for the user."""


class Mapping(NamedTuple):
    start: int
    end: int
    is_writable: bool
    is_shared: bool
    details: bytes  # These end in the name of its file, if it has one.


def mappings() -> List[Mapping]:
    with open("/proc/self/maps", "rb") as lines:
        rows = [line.replace(b"-", b" ", 1).split(None, 3) for line in lines]
    return [Mapping(int(r[0], 16), int(r[1], 16), b"w" in r[2], b"s" in r[2], r[3]) for r in rows]


def bytes_at(start: int, end: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * (end - start)).from_address(start)


class Buffers:
    """Their owners must keep them where they are."""

    def __init__(self, extents: Iterable[Extent], is_forked: bool) -> None:
        self._extents = _merged(extents)
        self._paged: List[Extent] = []
        known, read = mappings(), []
        can_ask = is_forked and _kernel_tells()
        for start, end in self._extents:
            mapping = known[bisect.bisect(known, (start, float("inf"))) - 1]  # type: ignore[arg-type,call-overload,unused-ignore]
            if not mapping.is_writable and end <= mapping.end:
                continue
            if mapping.is_shared and end - start > MOST_SHARED_BYTES:
                raise InexactError("the dataset holds a large array that others may write to")
            if mapping.is_shared or not can_ask or end - start <= LARGEST_READ_BYTES:
                read.append((start, end))
            else:  # Its first and last pages hold other things too.
                first, last = start + -start % PAGE, end - end % PAGE
                self._paged.append((first, last))
                read += [(start, first), (last, end)]
        self.paged_bytes = sum(end - start for start, end in self._paged)
        self._read = [bytes_at(*each) for each in read]
        self._checksums = list(map(zlib.crc32, self._read))

    def overlaps(self, start: int, end: int) -> bool:
        place = bisect.bisect(self._extents, (end, 0))
        return bool(place) and start < self._extents[place - 1][1]

    def were_written(self) -> bool:
        """Since the fork, whose child must still be alive."""
        checksums = list(map(zlib.crc32, self._read))
        return checksums != self._checksums or _has_own_pages(self._paged)


def _merged(extents: Iterable[Extent]) -> List[Extent]:
    merged: List[Extent] = []
    for start, end in sorted(each for each in extents if each[0] < each[1]):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _has_own_pages(extents: List[Extent]) -> bool:
    if not extents:
        return False
    with open("/proc/self/pagemap", "rb", 0) as table:
        for start, end in extents:
            entries = os.pread(table.fileno(), (end - start) // PAGE * 8, start // PAGE * 8)
            if 1 in entries[7::8].translate(_MAY_BE_WRITTEN):
                return True
    return False


def _kernel_tells() -> bool:
    written = ctypes.create_string_buffer(b"x" * 2 * PAGE)
    start = ctypes.addressof(written) // PAGE * PAGE + PAGE
    try:
        return _has_own_pages([(start, start + PAGE)])
    except OSError:
        return False
