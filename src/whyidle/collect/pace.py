"""Keeps a sampler's cost down, however many threads or GPUs it has to look at."""

import contextlib
import time
from collections.abc import Iterator

# CPU time that a sampler may spend ahead of its share, so that one slow sample leaves no gap.
ALLOWANCE_S = 0.04


class Pace:
    def __init__(self, least_interval_s: float, core_share: float) -> None:
        self._least_interval_s = least_interval_s
        self._core_share = core_share
        self._born_s = self._due_s = self._repaid_s = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_s

    @property
    def wait_s(self) -> float:
        return max(self._due_s - time.monotonic(), 0)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        started_s, cpu_s = time.monotonic(), time.thread_time()
        try:
            yield
        finally:
            repaying_s = (time.thread_time() - cpu_s) / self._core_share
            self._repaid_s = max(self._repaid_s, started_s) + repaying_s
            affordable_s = self._repaid_s - started_s - ALLOWANCE_S / self._core_share
            # A long run has samples enough, and its recording should stay small.
            sparing_s = min((started_s - self._born_s) / 2000, 10)
            self._due_s = started_s + max(self._least_interval_s, affordable_s, sparing_s)
