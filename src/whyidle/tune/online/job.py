"""The user's real run, which takes orders between two steps and never waits for one."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from whyidle.collect.progress import RANK_PATIENCE_S, Progress
from whyidle.model.plan import Block, Setup
from whyidle.model.recording import Job
from whyidle.model.report import Place
from whyidle.model.trial import BatchRead, BlockResult
from whyidle.probe.core import records
from whyidle.probe.fixes.shared_store import OFF, RELEASED
from whyidle.readers import live
from whyidle.tune.examination import Baseline, Examination, examination_of
from whyidle.tune.failure import JobError, OutOfTimeError
from whyidle.tune.jobs import lines_of_fixes, write_order
from whyidle.tune.measurement import Measurement

CACHE = "cache=true"
POLL_S = 0.02
WARM_SHARE = 0.1  # A data set may hold a few files twice.
LATE_STEPS_BEFORE_FILLING = 3
EARLY_FILLING_S = 0.8  # A job of one epoch gets nothing back for it.
UNDIAGNOSED_POLL_S = 0.2  # The job may take minutes to start, and may never train.


class JobEndedError(OutOfTimeError):
    pass


class OutOfReachError(Exception):
    """Some of the job's ranks would get no orders."""


class OnlineJob:
    """Serves the runner as both launcher and running job, since the user has started it already."""

    def __init__(self, folder: Path, job_so_far: Callable[[], Job]) -> None:
        self.progress = Progress(folder)
        self.has_ended = threading.Event()
        self.kept: dict[str, str] = {}  # The fixes that are proven.
        self.caches = False  # Whether the cache is in use, although it may not yet be proven.
        self.applied, self.calls, self.is_over = Setup(), 0, False
        self.start_s: float | None = None
        self.longest_step_s = 0.0
        self._folder, self._job_so_far = folder, job_so_far
        self._number, self._has_started = 0, False
        self._results: list[BlockResult] = []

    now_s = staticmethod(time.monotonic)

    def start(self, applied: Setup, first: Block, harmless: Collection[str]) -> "OnlineJob":
        if self._has_started:  # The very first block is in the job's plan.
            self.order(first)
        self._has_started = True
        return self

    def incidents(self) -> list[str]:
        return []

    def failure(self, reason: str) -> JobError:
        return JobError(reason, [])

    @property
    def switched_off(self) -> dict[str, str | None]:
        return self.progress.switched_off

    def order(self, block: Block) -> None:
        self._number += 1
        # The job pays for one profiler window, as under plain `run`.
        diagnosis = block.diagnosis and "light"
        fixes = block.fixes | ({"cache": block.fixes.get("cache", "fill")} if self.caches else {})
        order = replace(block, fixes=fixes, kept=self._between_trials, diagnosis=diagnosis)
        write_order(self._folder, self._number, order)

    @property
    def _between_trials(self) -> dict[str, str]:
        return self.kept | ({"cache": "true"} if self.caches else {})

    @property
    def has_warm_cache(self) -> bool:
        """Whether the job has come to files that it decoded before, as in a second epoch."""
        store = self.progress.cache.store
        return store is not None and store.repeats() > max(store.tally.entries * WARM_SHARE, 1)

    @property
    def is_cache_unproven(self) -> bool:
        return self.caches and CACHE not in Setup(self.kept).labels

    @property
    def can_cache(self) -> bool:
        store = self.progress.cache.store
        return store is None or store.state != RELEASED

    def stop_caching(self, may_resume: bool = False) -> None:
        self.caches, store = False, self.progress.cache.store
        if store is not None:
            store.set_state(OFF if may_resume else RELEASED)

    def train_on(self) -> None:
        """Have the job go on with the proven fixes, and free what the others hold."""
        self.order(Block(1, 1, fixes=self._between_trials, begins_comparison=True))

    def results(
        self, block: Block, patience_s: float, until_s: float
    ) -> tuple[list[BlockResult], list[BatchRead]]:
        give_up_s = float("inf")
        while True:
            self._results = [n for n in self._results if n.number == self._number and not n.ended]
            if results := self._results[:]:
                give_up_s = min(give_up_s, time.monotonic() + RANK_PATIENCE_S)
                if len(results) >= results[0].world_size or time.monotonic() > give_up_s:
                    self.calls = results[0].calls_so_far
                    return results, []
            # A first diagnosis can take all of a short epoch, whose files the next one wants.
            if not self._number and self.progress.steps_late_for_input >= LATE_STEPS_BEFORE_FILLING:
                self.progress.cache.fill_for(EARLY_FILLING_S)
            self.wait(POLL_S if self._number else UNDIAGNOSED_POLL_S)

    def examine(self, baseline: Baseline, diagnosis: Measurement) -> Examination:
        while not self.progress.can_be_diagnosed:
            self.wait(UNDIAGNOSED_POLL_S)
        recording = live.read(self._folder, self._job_so_far())
        if len(recording.processes) != diagnosis.result.world_size:
            raise OutOfReachError
        return examination_of(baseline, recording, diagnosis)

    def lines_of_fixes(self) -> dict[str, list[Place]]:
        return lines_of_fixes(self.progress)

    def close(self) -> None:
        """Leave the job running, since it is the user's."""

    def wait(self, seconds: float) -> None:
        has_ended = self.has_ended.wait(seconds)
        self._results += [
            msgspec.convert(each.fields, BlockResult)
            for each in self.progress.update()
            if type(each) is records.BlockResult
        ]
        if has_ended:
            raise JobEndedError


def whole_run(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Leave out of a journal the records of trials, so that it reads as one plain run."""
    return (each for each in lines if not each.startswith((b'["NewDiagnosis"', b'["FixState"')))
