"""A profiler keeps many tiny allocations, which stop glibc from reusing freed tensors.

On a CPU job that allocates much, the process can grow by a gigabyte in each profiled step.
"""

import contextlib
import ctypes
import os

LARGEST_COPY_BYTES = 4 * 2**30


def resident_bytes() -> int:
    """Zero where the system does not say."""
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def give_back_free_memory() -> None:
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def has_room_for(copy_bytes: int) -> bool:
    """A container's limit may be far below what the machine has."""
    with open("/proc/meminfo") as lines:
        available = next(int(each.split()[1]) * 1024 for each in lines if "MemAvailable" in each)
    return copy_bytes <= min(LARGEST_COPY_BYTES, available / 4)
