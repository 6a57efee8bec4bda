"""How the job's own processes used the machine during the steady state."""

from dataclasses import dataclass

import numpy as np

from whyidle.account.result import Account
from whyidle.model.columns import Ints
from whyidle.model.recording import Job


@dataclass
class HostLoad:
    usable_cores: float
    busy_cores: float
    waiting_threads: float  # On average: ready to run, with no core to run on.
    active_threads: int
    disk_wait_share: float  # Of the samples in which a process was blocked on a disk.
    io_wait_share: float | None  # The kernel's own count, which is often switched off.
    read_bytes_per_s: float | None
    major_faults_per_s: float
    swap_bytes: int | None
    samples: int
    others_cores: float  # Of the job's cores, that other processes used.

    @property
    def is_crowded_out(self) -> bool:
        """Whether the job waits for cores that others hold."""
        return self.others_cores >= 0.4 and self.waiting_threads >= 0.15 * self.busy_cores

    @property
    def cores_are_used_up(self) -> bool:
        return self.busy_cores + self.waiting_threads > 0.85 * self.usable_cores


def load_of(job: Job | None, account: Account) -> HostLoad | None:
    if job is None:
        return None
    host, run, others_ns = job.host, account.process.run, np.array(job.others_cpu_ns, np.int64)
    if run is not None:
        if account.steady is None:
            return None
        steps = run.steps.take(account.steady)
        inside = (host.at_ns >= steps.start_ns[0]) & (host.at_ns <= steps.end_ns[-1])
        host, others_ns = (
            host.take(inside),
            others_ns[inside] if len(others_ns) == len(inside) else others_ns[:0],
        )
    if len(host) < 2:
        return None

    def per_ns(totals: Ints) -> float:
        return int(totals[-1] - totals[0]) / int(host.at_ns[-1] - host.at_ns[0])

    return HostLoad(
        usable_cores=job.usable_cores,
        busy_cores=per_ns(host.cpu_ns),
        waiting_threads=per_ns(host.runnable_ns),
        active_threads=int(np.median(host.active_threads[1:])),
        disk_wait_share=float((host.in_disk_wait > 0).mean()),
        io_wait_share=per_ns(host.io_wait_ns) if host.io_wait_ns[-1] else None,
        read_bytes_per_s=1e9 * per_ns(host.read_bytes) if host.read_bytes[0] >= 0 else None,
        major_faults_per_s=1e9 * per_ns(host.major_faults),
        swap_bytes=int(host.swap_bytes.max()) if host.swap_bytes.max() >= 0 else None,
        samples=len(host),
        others_cores=max(per_ns(others_ns), 0) if len(others_ns) == len(host) else 0,
    )
