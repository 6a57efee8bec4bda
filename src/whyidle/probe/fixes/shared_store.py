"""Bytes by key, in anonymous memory that all the processes of a job share. It never evicts."""

import contextlib
import ctypes
import fcntl
import operator
import os
import struct
import threading
import time
from typing import Any, Iterator, List, NamedTuple, Optional, Sequence

from ..core.clock import now_ns
from ..core.heap import available_bytes

NAME = "whyidle cache"
OFF, FILLING, ON, RELEASED = range(4)
# Of the memory that was free at first: what it may take, and where it stops and lets go of all.
MOST_SHARE, STOP_SHARE, RELEASE_SHARE = 0.4, 0.4, 0.15
LOOK_EVERY_S, SHORTEST_LOOK_S = 0.5, 0.004
FASTEST_BYTES_PER_S = 2e10  # At which a machine's processes can fault in new memory.
KEY_BYTES, SLOTS, SLOTS_TRIED = 20, 2**21, 8
# Some processors copy several times slower to a neighbour that is a whole number of pages away.
SPARE_BYTES = 2048
_SLOT = struct.Struct("<%dsQI" % KEY_BYTES)  # A key, and where its bytes are.
_EMPTY = bytes(KEY_BYTES)
_STATE_AT, _TALLY_AT, _REPEATED_AT, _INDEX_AT = 0, 8, 64, 4096
_DATA_AT = _INDEX_AT + (SLOTS + SLOTS_TRIED) * _SLOT.size
_CLOSE_ON_EXEC = 1


class Tally(NamedTuple):
    free_bytes: int  # When the store was made.
    used_bytes: int
    entries: int
    storing_ns: int  # That those cost the job, beyond decoding them.

    @property
    def capacity(self) -> Optional[float]:
        """How many entries like these it has room for."""
        room = MOST_SHARE * self.free_bytes / (self.used_bytes or 1) * self.entries
        return min(room, SLOTS / 2) if self.entries else None


_TALLY = struct.Struct("<4Q")


class SharedStore:
    """Unlike /dev/shm, which containers keep small and loaders need, this has no limit of its own.

    It is read and written by system calls, so a reader cannot crash when it is released.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._next_look_s, self._has_room = 0.0, True

    @classmethod
    def open(cls, link: str) -> "Optional[SharedStore]":
        with contextlib.suppress(OSError):
            # Its maker may have ended, and another process have its number.
            if os.readlink(os.readlink(link)).startswith("/memfd:" + NAME):
                return cls(os.open(os.readlink(link), os.O_RDWR))
        return None

    @classmethod
    def create(cls, link: str) -> "Optional[SharedStore]":
        """Open the store behind a link, or make it. It lasts as long as any process has it open."""
        descriptor = ctypes.CDLL(None).memfd_create(NAME.encode(), _CLOSE_ON_EXEC)
        os.pwrite(descriptor, _TALLY.pack(available_bytes(), 0, 0, 0), _TALLY_AT)
        os.ftruncate(descriptor, _DATA_AT)
        if not os.path.exists(link):  # Its maker may have ended.
            with contextlib.suppress(OSError):
                os.unlink(link)
        try:
            os.symlink("/proc/%d/fd/%d" % (os.getpid(), descriptor), link)
        except FileExistsError:
            os.close(descriptor)
            return cls.open(link)
        return cls(descriptor)

    def close(self) -> None:
        os.close(self._file)

    @property
    def state(self) -> int:
        return os.pread(self._file, 1, _STATE_AT)[0]

    def set_state(self, state: int) -> None:
        with self._alone():
            if self.state != RELEASED:
                os.pwrite(self._file, bytes([state]), _STATE_AT)
            if state == RELEASED:
                os.ftruncate(self._file, _INDEX_AT)

    @property
    def tally(self) -> Tally:
        return Tally(*_TALLY.unpack(os.pread(self._file, _TALLY.size, _TALLY_AT)))

    def repeats(self) -> int:
        """Return about how often a key that it holds has been asked for."""
        return int.from_bytes(os.pread(self._file, 8, _REPEATED_AT), "little")

    def find(self, key: bytes) -> "Optional[Stored]":
        slots = os.pread(self._file, SLOTS_TRIED * _SLOT.size, _first_slot_at(key))
        place = slots.find(key)
        if place < 0 or place % _SLOT.size:
            return None
        os.pwrite(self._file, (self.repeats() + 1).to_bytes(8, "little"), _REPEATED_AT)
        return Stored(self, *_SLOT.unpack_from(slots, place)[1:])

    def read_into(self, buffers: List[Any], start: int) -> None:
        """Fill buffers of bytes, or raise OSError if the store has been released."""
        is_whole = os.preadv(self._file, buffers, start) == sum(map(len, buffers))
        if not is_whole or self.state == RELEASED:
            raise OSError

    def has_room(self) -> bool:
        if time.monotonic() >= self._next_look_s:
            self._next_look_s, tally = time.monotonic() + LOOK_EVERY_S, self.tally
            free_share = available_bytes() / tally.free_bytes
            is_full = tally.used_bytes >= MOST_SHARE * tally.free_bytes
            self._has_room = free_share > STOP_SHARE and not is_full
        return self._has_room

    def give_way(self, stop: threading.Event) -> None:
        """Let go of everything once memory is short. Free memory is read before it can run out."""
        least_bytes = RELEASE_SHARE * self.tally.free_bytes
        while self.state != RELEASED:
            free_bytes = available_bytes()
            if free_bytes < least_bytes:
                self.set_state(RELEASED)
            wait_s = (free_bytes - least_bytes / 2) / FASTEST_BYTES_PER_S
            if stop.wait(min(max(wait_s, SHORTEST_LOOK_S), LOOK_EVERY_S)):
                return

    def put(self, key: bytes, parts: Sequence[bytes], began_ns: int) -> None:
        size = sum(map(len, parts))
        with self._alone():
            tally, first_at = self.tally, _first_slot_at(key)
            slots = os.pread(self._file, SLOTS_TRIED * _SLOT.size, first_at)
            keys = [slots[at : at + KEY_BYTES] for at in range(0, len(slots), _SLOT.size)]
            fits = tally.used_bytes + size <= MOST_SHARE * tally.free_bytes
            if not fits or self.state == RELEASED or key in keys or _EMPTY not in keys:
                return
            start, slot_at = _DATA_AT + tally.used_bytes, first_at + keys.index(_EMPTY) * _SLOT.size
            if os.pwritev(self._file, parts, start) == size:
                grown = map(operator.add, tally, (0, size, 1, now_ns() - began_ns))
                os.pwrite(self._file, _TALLY.pack(*grown), _TALLY_AT)
                # The key goes in last, since readers take no lock.
                os.pwrite(self._file, _SLOT.pack(_EMPTY, start, size), slot_at)
                os.pwrite(self._file, key, slot_at)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if self._pid != os.getpid():  # Another thread may have held the lock at the fork.
            self._pid, self._lock = os.getpid(), threading.Lock()
        with self._lock:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)


class Stored(NamedTuple):
    """Where a key's bytes are."""

    store: SharedStore
    start: int
    size: int

    def read(self, offset: int = 0, size: Optional[int] = None) -> memoryview:
        size = self.size if size is None else size
        content = memoryview(bytearray(size + SPARE_BYTES))[:size]
        self.store.read_into([content], self.start + offset)
        return content


def _first_slot_at(key: bytes) -> int:
    return _INDEX_AT + int.from_bytes(key[:4], "little") % SLOTS * _SLOT.size
