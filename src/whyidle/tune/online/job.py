"""The real run, which takes orders between two steps and never waits for one."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from whyidle.collect.progress import Progress
from whyidle.model.plan import Block, Order
from whyidle.model.recording import Job, Recording
from whyidle.model.trial import BlockResult
from whyidle.probe.core import records
from whyidle.readers import live
from whyidle.tune.job import write_order
from whyidle.tune.measurement import Measurement, measure

POLL_S = 0.02


class JobEndedError(Exception):
    pass


class OnlineJob:
    def __init__(self, folder: Path, job_so_far: Callable[[], Job]) -> None:
        self.folder = folder
        self.progress = Progress(folder)
        self.has_ended = threading.Event()
        self.ranks = 1
        self._job_so_far = job_so_far
        self._number = 1
        self._results: list[BlockResult] = []

    def wait(self, seconds: float) -> None:
        has_ended = self.has_ended.wait(seconds)
        self._results += [
            msgspec.convert(each.fields, BlockResult)
            for each in self.progress.update()
            if type(each) is records.BlockResult
        ]
        if has_ended:
            raise JobEndedError

    def let_train(self, steps: int, seconds: float, poll_s: float = 0.1) -> None:
        until_steps, until_s = self.progress.steps + steps, time.monotonic() + seconds
        while self.progress.steps < until_steps or time.monotonic() < until_s:
            self.wait(poll_s)

    def keep(self, fixes: dict[str, str], diagnosis: bool = False) -> None:
        self._order(Order([], fixes, diagnosis))

    def run(self, blocks: list[Block], then: dict[str, str]) -> list[Measurement]:
        """One after another, on all ranks. The job goes on with the fixes in `then`."""
        first, self._results = self._number, []
        self._order(Order(blocks, then))
        while len(self._results) < self.ranks * len(blocks):
            self.wait(POLL_S)
        by_block = [[r for r in self._results if r.number == n] for n in range(first, self._number)]
        return [measure(results, [], 0, 1) for results in by_block]

    def _order(self, order: Order) -> None:
        write_order(self.folder, self._number, order)
        self._number += max(len(order.blocks), 1)

    def recording(self) -> Recording:
        """Since the latest diagnosis began."""
        return live.read(self.folder, self._job_so_far())


def whole_run(lines: Iterable[bytes]) -> Iterator[bytes]:
    """For the reader of a journal: no diagnosis makes it forget, and no trial is in force."""
    return (each for each in lines if not each.startswith((b'["NewDiagnosis"', b'["FixState"')))
