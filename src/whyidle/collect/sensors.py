"""The samplers that stand beside a job, whoever started it."""

import time
from collections.abc import Sequence

from whyidle.collect.gpus import GpuSampler
from whyidle.collect.host import HostSampler
from whyidle.model.recording import Job


class Sensors:
    def __init__(self, pid: int, command: Sequence[str], started_ns: int | None = None) -> None:
        self.host = HostSampler(pid)
        self.gpus = GpuSampler(self.host.pids)
        self._command = list(command)
        self._started_ns = started_ns or time.monotonic_ns()

    def __enter__(self) -> "Sensors":
        return self

    def __exit__(self, *_error: object) -> None:
        self.gpus.stop()

    def job(self, exit_code: int | None = None) -> Job:
        """As it stands so far."""
        host = self.host
        return Job(
            self._command,
            self._started_ns,
            host.usable_cores,
            host.samples(),
            exit_code,
            host.threads(),
            host.opened_gpu,
            self.gpus.machine(),
            time.time_ns() - (time.monotonic_ns() - self._started_ns),
            list(host.others_cpu_ns),
        )
