"""How the job's own processes used the machine during the steady state."""

from dataclasses import dataclass

import numpy as np

from whyidle.rules.rule import Case


@dataclass
class HostLoad:
    usable_cores: float
    busy_cores: float
    waiting_threads: float  # On average: ready to run, with no core to run on.
    active_threads: int
    disk_wait_share: float
    samples: int

    @property
    def cores_are_used_up(self) -> bool:
        return self.busy_cores + self.waiting_threads > 0.85 * self.usable_cores


def host_load(case: Case) -> HostLoad | None:
    job, run, steady = case.recording.job, case.run, case.account.steady
    if job is None or run is None or steady is None:
        return None
    steps = run.steps.take(steady)
    host = job.host.take(
        (job.host.at_ns >= steps.start_ns[0]) & (job.host.at_ns <= steps.end_ns[-1])
    )
    if len(host) < 2:
        return None
    elapsed_ns = int(host.at_ns[-1] - host.at_ns[0])
    return HostLoad(
        job.usable_cores,
        int(host.cpu_ns[-1] - host.cpu_ns[0]) / elapsed_ns,
        int(host.runnable_ns[-1] - host.runnable_ns[0]) / elapsed_ns,
        int(np.median(host.active_threads[1:])),
        float((host.in_disk_wait > 0).mean()),
        len(host),
    )
