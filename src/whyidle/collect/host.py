"""Samples the job's own process tree, and apart from that what others use of its cores."""

import contextlib
import os
import time
from collections import Counter
from pathlib import Path

import psutil

from whyidle.collect.pace import Pace
from whyidle.model.recording import HostSamples, ThreadLoad

# A thread counts as active if it wanted a core for this share of the time between two samples.
ACTIVE_SHARE = 0.1
INTERVAL_S = 0.2
CORE_SHARE = 0.004
# Every few samples, since these change slowly and cost more to read.
SLOW_FACTS_EVERY = 8
BUSIEST_THREADS = 8
GPU_DEVICES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd")


def quota_cores(pid: int, root: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest CPU quota of the process's control group and those above it."""
    folders = {root, root / "cpu"}
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            folders |= {
                top / each for top in (root, root / "cpu") for each in (group, *group.parents)
            }
    cores = float("inf")
    for folder in folders:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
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


class _Growth:
    """A sum of counters whose owners come and go."""

    def __init__(self) -> None:
        self.total = 0
        self._last: dict[int, int] = {}
        self._before: dict[int, int] = {}

    def update(self, values: dict[int, int]) -> dict[int, int]:
        grown = {key: max(value - self._last.get(key, 0), 0) for key, value in values.items()}
        self.total += sum(grown.values())
        # An owner that was missed once must not count from zero again. Ids get reused, though.
        self._last = self._before | values
        self._before = values
        return grown


class HostSampler:
    def __init__(self, pid: int) -> None:
        self.opened_gpu: bool | None = None
        self._pid = pid
        self._pace = Pace(INTERVAL_S, CORE_SHARE)
        self._rows: list[tuple[int, ...]] = []
        self._at_ns = time.monotonic_ns()
        self._ran, self._waited, self._read, self._blocked, self._faults = (
            _Growth() for _ in range(5)
        )
        self._swap_bytes = -1
        self._reads_known = False
        self._by_thread: Counter[tuple[int, int]] = Counter()
        self._cores = _affinity(pid)
        self._quota = quota_cores(pid)
        self.others_cpu_ns: list[int] = []
        self._allowed = set(self._cores)

    def pids(self) -> set[int]:
        return {each.pid for each in process_tree(self._pid)}

    @property
    def usable_cores(self) -> float:
        """The cores that the job's threads may run on, or its quota if that is less."""
        return min(float(len(self._cores) or os.cpu_count() or 1), self._quota)

    def sample(self) -> None:
        if self._pace.is_due:
            with self._pace.sampling():
                self._sample(process_tree(self._pid))

    def _sample(self, tree: list[psutil.Process]) -> None:
        ran, waited, owners, read, blocked, faults, in_disk_wait = {}, {}, {}, {}, {}, {}, 0
        own_ticks = 0
        for pid in (each.pid for each in tree):
            with contextlib.suppress(OSError):
                # psutil offers neither the time spent waiting for a core, nor major faults.
                fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
                in_disk_wait += fields[0] == b"D"
                own_ticks += sum(map(int, fields[11:15]))  # With those of children that have ended.
                faults[pid], blocked[pid] = int(fields[9]), int(fields[39])
                for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                    with contextlib.suppress(OSError):
                        times = _read(f"/proc/{pid}/task/{thread}/schedstat").split()
                        ran[thread], waited[thread] = int(times[0]), int(times[1])
                        owners[thread] = pid
                read[pid] = int(_read(f"/proc/{pid}/io").split()[9])
        if not ran:
            return
        now_ns, running, waiting = (
            time.monotonic_ns(),
            self._ran.update(ran),
            self._waited.update(waited),
        )
        least_ns = ACTIVE_SHARE * (now_ns - self._at_ns)
        active = [thread for thread in ran if running[thread] + waiting[thread] > least_ns]
        if self._rows:
            self._by_thread.update({(owners[thread], thread): running[thread] for thread in active})
            self._cores = set().union(*map(_affinity, active)) or self._cores
        for growth, values in (
            (self._read, read),
            (self._blocked, blocked),
            (self._faults, faults),
        ):
            growth.update(values)
        self._reads_known |= bool(read)
        if len(self._rows) % SLOW_FACTS_EVERY == 1:
            self._read_slow_facts(tree)
        self._at_ns = now_ns
        self._note_others(own_ticks)
        self._rows.append(
            (
                now_ns,
                self._ran.total,
                self._waited.total,
                len(active),
                in_disk_wait,
                self._read.total if self._reads_known else -1,
                self._blocked.total * 10**9 // os.sysconf("SC_CLK_TCK"),
                self._faults.total,
                self._swap_bytes,
            )
        )

    def _note_others(self, own_ticks: int) -> None:
        with open("/proc/stat", "rb") as lines:
            rows = [line.split() for line in lines if line[:3] == b"cpu" and line[3:4] != b" "]
        mine = [row for row in rows if int(row[0][3:]) in self._allowed]
        ticks = sum(int(each) for row in mine for each in row[1:4]) - own_ticks
        ours_s = 0 if self._pid == os.getpid() else time.process_time()
        self.others_cpu_ns.append(int(1e9 * (ticks / os.sysconf("SC_CLK_TCK") - ours_s)))

    def _read_slow_facts(self, tree: list[psutil.Process]) -> None:
        self._swap_bytes = 0
        for process in tree:
            with contextlib.suppress(OSError, IndexError):
                swapped = _read(f"/proc/{process.pid}/status").partition(b"VmSwap:")[2]
                self._swap_bytes += 1024 * int(swapped.split()[0])
            if not self.opened_gpu:
                with contextlib.suppress(OSError):
                    self.opened_gpu = _has_gpu_open(process.pid)

    def samples(self) -> HostSamples:
        return HostSamples.from_rows(self._rows)

    def recent_cores(self) -> float | None:
        rows = self._rows[-5:]
        return (rows[-1][1] - rows[0][1]) / (rows[-1][0] - rows[0][0]) if len(rows) > 1 else None

    def threads(self) -> list[ThreadLoad]:
        elapsed_ns = self._rows[-1][0] - self._rows[0][0] if self._rows else 0
        return [
            ThreadLoad(pid, thread, round(ran_ns / elapsed_ns, 3))
            for (pid, thread), ran_ns in self._by_thread.most_common(BUSIEST_THREADS)
        ]


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(8192)


def _affinity(thread: int) -> set[int]:
    with contextlib.suppress(OSError, AttributeError):
        return os.sched_getaffinity(thread)
    return set()


def _has_gpu_open(pid: int) -> bool:
    for name in os.listdir(f"/proc/{pid}/fd")[:256]:
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/{pid}/fd/{name}").startswith(GPU_DEVICES):
                return True
    return False
