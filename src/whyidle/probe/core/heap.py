"""Reads how much memory this process has and how much is left, and gives free memory back."""

import contextlib
import ctypes
import os
import pathlib

# For the second version of control groups, and the first.
_MEMORY_FILES = (
    ("", "max", "current", "%s_file"),
    ("/memory", "limit_in_bytes", "usage_in_bytes", "total_%s_file"),
)


def resident_bytes() -> int:
    """Return the resident size of this process, or zero where the system does not say."""
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def give_back_free_memory() -> None:
    """Trim the heap. A profiler's tiny allocations stop glibc from reusing freed tensors."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def private_bytes() -> int:
    with open("/proc/self/statm") as file:
        _, resident, shared = map(int, file.read().split()[:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def available_bytes(root: str = "/sys/fs/cgroup") -> int:
    """Return the memory that is free on the machine and in each control group of this process."""
    available = 1024 * _field("/proc/meminfo", "MemAvailable:")
    with open("/proc/self/cgroup") as lines:
        groups = {pathlib.PurePath(line.strip().split(":", 2)[2]) for line in lines}
    for group in {str(each) for own in groups for each in (own, *own.parents)}:
        for top, limit, usage, cache in _MEMORY_FILES:
            folder = root + top + group + "/memory."
            with contextlib.suppress(OSError, ValueError):
                left = _field(folder + limit) - _field(folder + usage)
                cached = (_field(folder + "stat", cache % kind) for kind in ("inactive", "active"))
                available = min(available, left + sum(cached))
    return available


def _field(path: str, name: str = "") -> int:
    with open(path) as file:
        words = file.read().split()
    return int(words[words.index(name) + 1 if name else 0])


def has_room_for(copy_bytes: int) -> bool:
    """Whether each rank on this machine can make such a copy, and leave half the memory free."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return copy_bytes * ranks <= available_bytes() / 2
