"""Keeps a forked worker from any effect outside itself, and shows when it tried to have one."""

import contextlib
import ctypes
import gc
import mmap
import os
import resource
import struct
import sys
from typing import Any, Container, Dict, NamedTuple, Optional, Tuple

from .memory import Mapping, bytes_at, mappings

_CHANGING_FILES = (*range(82, 89), 90, 258, *range(263, 267), 268, 280, 316)  # On x86-64.


class SystemCalls(NamedTuple):
    machine: int  # As seccomp names it.
    opening: Dict[int, int]  # Each with the argument that holds its flags.
    positional: Dict[int, int]  # Maps, reads and writes at an offset, with that of their file.
    forbidden: Tuple[int, ...]  # These change files, make sockets, run programs or send signals.


SYSTEM_CALLS = {
    "x86_64": SystemCalls(
        0xC000003E,
        {2: 1, 257: 2},
        {9: 4, **dict.fromkeys((17, 18, 295, 296, 327, 328), 0)},
        (41, *range(57, 60), 62, 76, *_CHANGING_FILES, 322, 437),
    ),
    "aarch64": SystemCalls(
        0xC00000B7,
        {56: 2},
        {222: 4, **dict.fromkeys((67, 68, 69, 70, 286, 287), 0)},
        (*range(34, 39), 45, 53, 88, 129, 198, 221, 276, 281, 437),
    ),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_SET, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _KILL = 0x7FFF0000, 0x80000000
_DEATH_SIGNAL, _SECCOMP, _NO_NEW_PRIVILEGES = 1, 22, 38
_AT_THIS_ADDRESS = 0x10
_libc = ctypes.CDLL(None, use_errno=True)

Stamp = Optional[Tuple[int, int, int]]


def _prctl(*arguments: int) -> None:
    if _libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])):
        raise OSError(ctypes.get_errno(), "this kernel cannot isolate a worker")


def signal_on_parents_death(number: int) -> None:
    _prctl(_DEATH_SIGNAL, number)


def leave_the_job(kept: Container[int]) -> None:
    """The job's finalizers must not run here, and its open files are all swapped for one."""
    gc.freeze()
    sys.settrace(None)
    sys.setprofile(None)
    sys.dont_write_bytecode = True
    # At a limit of 1, the kernel does not call a crash reporter either.
    resource.setrlimit(
        resource.RLIMIT_CORE, (min(abs(resource.getrlimit(resource.RLIMIT_CORE)[1]), 1),) * 2
    )
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # If memory runs out, a worker is killed and not the job.
    _swap_open_files(kept)


def _swap_open_files(kept: Container[int]) -> int:
    """Gives the highest number. It leaves no gap, so that a file opened later has a higher one."""
    stand_in = os.memfd_create("whyidle")
    os.ftruncate(stand_in, 2**16)
    highest = max(map(int, os.listdir("/proc/self/fd"))) + 1
    for number in range(highest + 1):
        if number not in kept:
            os.dup2(stand_in, number)
    return highest


class Isolation:
    """A write to shared memory then ends the worker with SIGSEGV, and a forbidden call SIGSYS."""

    def __init__(self, own_file: int, channel: int) -> None:
        self._files: Optional[Dict[str, Stamp]] = None
        self._stand_in = _swap_open_files([own_file, channel])
        self._position = 0
        self._used_open_file()  # The job's buffers may have held text.
        for each in mappings():
            if each.is_shared and each.is_writable:
                _unshare(each)
        sys.addaudithook(self._note_read)
        _forbid_calls(own_file, self._stand_in)

    def begin(self) -> None:
        self._files = {}

    def end(self) -> Optional[Dict[str, Stamp]]:
        """The files that were read meanwhile, or None if one that the job has open was used."""
        files, self._files = self._files, None
        return None if self._used_open_file() else files

    def _used_open_file(self) -> bool:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, ValueError):
                stream.flush()
        before, self._position = self._position, os.lseek(self._stand_in, 0, os.SEEK_CUR)
        return before != self._position

    def _note_read(self, event: str, arguments: Tuple[Any, ...]) -> None:
        is_read = event in ("open", "os.listdir", "os.scandir")
        if is_read and self._files is not None and not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0] or ".")
            self._files.setdefault(path, stamp_of(path))


def _unshare(mapping: Mapping) -> None:
    """A lock guards nothing here, so it gets a private copy. tqdm takes one even when silent."""
    place = [ctypes.c_ulong(each) for each in (mapping.start, mapping.end - mapping.start)]
    if b"/dev/shm/sem." in mapping.details:
        memory = bytes_at(mapping.start, mapping.end)
        content, flags = memory.raw, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _AT_THIS_ADDRESS
        _libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        memory.raw = content
    else:
        _libc.mprotect(*place, mmap.PROT_READ)


def stamp_of(path: str) -> Stamp:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def _forbid_calls(own_file: int, highest_inherited: int) -> None:
    """A filter in classic BPF. A jump gives how many lines to skip if true, and if false."""
    machine, opening, positional, forbidden = SYSTEM_CALLS[os.uname().machine]
    kill, allow = (_RETURN, 0, 0, _KILL), (_RETURN, 0, 0, _ALLOW)
    lines = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), kill, (_LOAD, 0, 0, 0)]
    for number in forbidden:
        lines += [(_IF_EQUAL, 0, 1, number), kill]
    for number, flags in opening.items():
        lines += [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, 16 + 8 * flags)]
        lines += [(_IF_ANY_SET, 0, 1, _WRITING), kill, allow]
    for number, file in positional.items():
        lines += [(_IF_EQUAL, 0, 5, number), (_LOAD, 0, 0, 16 + 8 * file)]
        lines += [(_IF_EQUAL, 2, 0, own_file), (_IF_ABOVE, 1, 0, highest_inherited), kill, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *n) for n in [*lines, allow]))
    program = ctypes.create_string_buffer(struct.pack("HP", len(lines) + 1, ctypes.addressof(code)))
    _prctl(_NO_NEW_PRIVILEGES, 1)
    _prctl(_SECCOMP, 2, ctypes.addressof(program))
