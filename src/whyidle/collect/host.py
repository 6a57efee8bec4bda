"""Samples the job's own process tree. Other people's load is never counted."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from whyidle.model.recording import HostSamples

# A thread counts as active if it wanted a core for this share of the time between two samples.
ACTIVE_SHARE = 0.1


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores that this process may run on, or its container's quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = float(len(affinity(0)) if affinity else os.cpu_count() or 1)
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                cores = min(cores, quota / period)
    return cores


def process_tree(pid: int) -> list[psutil.Process]:
    """Parents come before their children."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


class HostSampler:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._rows: list[tuple[int, ...]] = []
        self._threads: dict[str, tuple[int, int]] = {}
        self._at_ns = time.monotonic_ns()
        self._cpu_ns = self._runnable_ns = 0

    def sample(self) -> None:
        threads, in_disk_wait = {}, 0
        for process in process_tree(self._pid):
            with contextlib.suppress(OSError, psutil.Error):
                in_disk_wait += process.status() == psutil.STATUS_DISK_SLEEP
                # psutil does not offer the time that a thread spent waiting for a core.
                for task in os.scandir(f"/proc/{process.pid}/task"):
                    ran_ns, waited_ns, _ = Path(task, "schedstat").read_bytes().split()
                    threads[task.name] = (int(ran_ns), int(waited_ns))
        if not threads:
            return
        now_ns, active = time.monotonic_ns(), 0
        for thread, (ran, waited) in threads.items():
            ran_before, waited_before = self._threads.get(thread, (0, 0))
            self._cpu_ns += ran - ran_before
            self._runnable_ns += waited - waited_before
            wanted_ns = ran - ran_before + waited - waited_before
            active += wanted_ns > ACTIVE_SHARE * (now_ns - self._at_ns)
        self._threads, self._at_ns = threads, now_ns
        self._rows.append((now_ns, self._cpu_ns, self._runnable_ns, active, in_disk_wait))

    def samples(self) -> HostSamples:
        return HostSamples.from_rows(self._rows)
