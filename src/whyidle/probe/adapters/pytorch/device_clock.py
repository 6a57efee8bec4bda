"""Notes when the GPU finishes a step. The host may be steps ahead, and is never made to wait."""

import time
from collections import deque
from typing import Any, Deque, Tuple

import torch

from ...core import records
from ...core.journal import Journal

# At the job's end. A GPU that has hung must not keep the job from exiting.
LAST_STEPS_PATIENCE_S = 2.0


def record_event(gpu: int) -> Any:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(gpu))
    return event


class DeviceClock:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._inherited: Any = None
        self.reset()

    def reset(self) -> None:
        self._inherited = dict(vars(self))  # A forked child cannot destroy its parent's events.
        self._pending: Deque[Tuple[int, Any]] = deque()  # A step's end on the host, and its event.
        self._last: Any = None
        self._last_ns = 0

    def mark(self, end_ns: int, gpu: int) -> None:
        self._pending.append((end_ns, record_event(gpu)))
        self._read_finished()

    def finish(self) -> None:
        until_s = time.monotonic() + LAST_STEPS_PATIENCE_S
        while self._read_finished() and time.monotonic() < until_s:
            time.sleep(0.001)

    def _read_finished(self) -> bool:
        """Journal the steps that the GPU has finished. Return whether any are left."""
        while self._pending and self._pending[0][1].query():
            end_ns, event = self._pending.popleft()
            self._last_ns += int(self._last.elapsed_time(event) * 1e6) if self._last else 0
            self._last = event
            self._journal.write_numbers(records.DeviceEnd, (end_ns, self._last_ns))
        return bool(self._pending)
