"""Nanosecond clocks, which Python 3.6 lacks."""

import time
from typing import Callable, Optional

now_ns: Callable[[], int] = getattr(time, "monotonic_ns", lambda: int(time.monotonic() * 1e9))
_unix_ns: Callable[[], int] = getattr(time, "time_ns", lambda: int(time.time() * 1e9))


def unix_offset_ns() -> int:
    """Return what to add to `now_ns` to get the clock that the profiler stamps events with."""
    readings = [(now_ns(), _unix_ns(), now_ns()) for _ in range(5)]
    before, unix, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return unix - (before + after) // 2


def own_cpu_clock() -> Optional[int]:
    """Return a clock id through which another thread can read the calling thread's CPU time."""
    import threading

    find = getattr(time, "pthread_getcpuclockid", None)
    return find(threading.get_ident()) if find else None
