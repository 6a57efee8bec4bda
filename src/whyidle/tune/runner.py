"""Runs blocks of the job with any fixes, within the budget, and starts it only when it must."""

import contextlib
import math
from collections import Counter

from msgspec.structs import replace

from whyidle.fixes import FIXES
from whyidle.fixes.recipe import Recipe
from whyidle.model.plan import Block, Setup
from whyidle.model.terms import JobTerms
from whyidle.model.trial import BlockResult
from whyidle.probe.protect import incidents
from whyidle.tune.caching import fills_first
from whyidle.tune.failure import (
    KILLED,
    OUT_OF_MEMORY,
    HangError,
    JobError,
    OutOfTimeError,
    refusals_in,
)
from whyidle.tune.jobs import Launcher, RunningJob
from whyidle.tune.measurement import Measurement, measure
from whyidle.tune.pauses import Pauses

# A trial has hung when it is silent this many times longer than the plain job ever was.
PATIENCE = 5
LEAST_PATIENCE_S = 20.0
MOST_NOTES = 3
WARM_UP = Block(settle_calls=2, timed_calls=1, keeps_snapshot=True)
WARM_UP_CALLS = WARM_UP.settle_calls + WARM_UP.timed_calls
FIRST_USE_CALLS = 3
MOST_REPEATS = 3
TOO_SHORT = "the job ends after too few steps for a trial"


class UnswitchableError(Exception):
    """A fix has turned out to need a start of its own."""


class CrowdedError(Exception):
    """A job has run out of memory beside others, so fewer take turns from now on."""


class Runner:
    def __init__(self, launcher: Launcher, budget_s: float) -> None:
        self.start_s = 0.0  # Until the first step, as of the latest ordinary start.
        self.starts = 0
        self.reserve_s = 0.0  # Kept from the end of the budget.
        self.needs_a_start = {"accumulation"}  # Fixes that cannot be switched.
        self.terms = JobTerms()
        self.readings: list[BlockResult] = []  # That those were found from.
        self._incidents: dict[str, None] = {}  # Of runs that went on all the same.
        self.pauses = Pauses()
        self.job: RunningJob | None = None
        self.results: list[BlockResult] = []  # Of the latest block, from every rank.
        self.setup = Setup()  # That the latest block was to run with.
        self.most_jobs = math.inf  # That can be alive at once, as far as is known.
        self.least_patience_s = LEAST_PATIENCE_S
        self.filling_calls = 0  # That a cache needs in each start, before it shows its gain.
        self._waiting: list[RunningJob] = []  # For their turn; the latest is the last.
        self._numbers: dict[RunningJob, int] = {}  # Of their starts.
        self._launcher = launcher
        self._started_s = launcher.now_s()
        self._budget_s = budget_s
        self._step_patience_s = math.inf
        self._sees_samples = False
        self._lengths: dict[str, int] = {}  # In calls, of jobs that have ended by themselves.
        self._switched_off: dict[str, str | None] = {}
        self._uses: Counter[str] = Counter()  # Of each set of fixes, in this start.

    @property
    def elapsed_s(self) -> float:
        return self._launcher.now_s() - self._started_s

    @property
    def left_s(self) -> float:
        return self._budget_s - self.reserve_s - self.elapsed_s

    @property
    def notes(self) -> list[str]:
        texts = [each for each in self._incidents if not incidents.peer_refused(each)][:MOST_NOTES]
        texts += map(". ".join, filter(None, [refusals_in(list(self._incidents))]))
        return [f"whyidle's protection {each}." for each in texts]

    def can_switch(self, change: Setup) -> bool:
        return not change.flags and self.needs_a_start.isdisjoint(change.fixes)

    def _from_start(self, setup: Setup) -> Setup:
        fixes = {name: value for name, value in setup.fixes.items() if name in self.needs_a_start}
        is_resized = setup.flags or fixes.keys() & {"batch_size", "max_tokens"}
        return replace(setup, fixes=fixes, update_ratio=setup.update_ratio if is_resized else 1)

    def calls_in_a_start(self, setup: Setup) -> float:
        length = self._lengths.get(_key(self._from_start(setup)), math.inf)
        return length - WARM_UP_CALLS - 1

    def make_room(self, setup: Setup, calls: int) -> None:
        """End the job now if it would end by itself within this many calls."""
        if self.job and self.job.calls > WARM_UP_CALLS and calls > self._calls_left(setup):
            self.job.close()

    def _calls_left(self, setup: Setup) -> float:
        return self.calls_in_a_start(setup) + WARM_UP_CALLS - (self.job.calls if self.job else 0)

    @property
    def switched_off(self) -> dict[str, str | None]:
        return self._switched_off | (self.job.switched_off if self.job else {})

    def why_given_up(self, setup: Setup) -> str | None:
        """Say which of these fixes has switched itself off, as one may long after its trial."""
        off = self.switched_off
        return next((f"{label} {off[label]}" for label in setup.labels if label in off), None)

    @property
    def start_number(self) -> int | None:
        """Tells the running job from all other starts."""
        return self._numbers[self.job] if self.job and not self.job.is_over else None

    def close(self) -> None:
        self.close_waiting()
        if self.job is not None:
            self.job.close()

    def close_waiting(self) -> None:
        while self._waiting:
            self._waiting.pop().close()

    def turn_to(self, setup: Setup) -> bool:
        """Make the job that started with this setup the running one. Return whether it is alive."""
        alive = [each for each in (*self._waiting, self.job) if each and not each.is_over]
        self.job = next((each for each in alive if each.applied.labels == setup.labels), None)
        self._waiting = [each for each in alive if each is not self.job]
        return self.job is not None

    def start(self, setup: Setup, block: Block) -> Measurement:
        """Run a block in a new start, with every fix applied as `run --apply` does.

        Other jobs stay alive if the block takes turns, and if this one can start beside them.
        """
        if self.turn_to(setup) and self.job:
            self.job.close()
        while len(self._waiting) >= (self.most_jobs if block.takes_turns else 1):
            self._waiting.pop(0).close()
        if others := len(self._waiting):
            with contextlib.suppress(JobError):  # They may hold its memory, a port or a lock.
                return self._start(setup, block)
            self.close()
        measurement = self._start(setup, block)
        self.most_jobs = others or self.most_jobs
        return measurement

    def _start(self, setup: Setup, block: Block) -> Measurement:
        if self.left_s < self.start_s:
            raise OutOfTimeError
        began_s, self.starts = self._launcher.now_s(), self.starts + 1
        self._uses.clear()
        setup = Recipe(setup, self.terms).applied()
        self.job = job = self._launcher.start(setup, block, self._incidents)
        self._numbers = {n: self._numbers[n] for n in self._waiting} | {job: self.starts}
        measurement = self._measure(job, setup, block, began_s, PATIENCE * self.start_s)
        if measurement is None or measurement.result.timed.calls < 1:
            raise self._launcher.failure("it ended after too few steps to time")
        if job.start_s and not any(FIXES[name].start_s for name in setup.fixes):
            self.start_s = job.start_s
        return measurement

    def run(self, setup: Setup, block: Block, applied: bool = False) -> Measurement:
        """Run a block in the running job, if that can be switched to this setup or has it."""
        from_start = setup if applied else self._from_start(setup)
        switched = {n: value for n, value in setup.fixes.items() if n not in from_start.fixes}
        key = _key(Setup(switched))
        for attempt in range(2 * MOST_REPEATS):
            self.turn_to(from_start)
            if not block.takes_turns:
                self.close_waiting()
            self.make_room(setup, block.settle_calls + max(block.timed_calls, block.least_calls))
            if self.job is None or self.job.is_over:
                self.start(from_start, replace(WARM_UP, takes_turns=block.takes_turns))
            assert self.job is not None
            if self.job.is_over:
                break
            is_new = bool(switched) and not self._uses[key] and not block.replay
            settle_calls = block.settle_calls + FIRST_USE_CALLS * is_new
            if fills_first(Setup(switched)) and not block.replay:
                settle_calls += self.filling_calls * (not self._uses["filling"])
                self._uses["filling"] += 1
            order = replace(block, fixes=switched, settle_calls=settle_calls)
            self._uses[key] += 1
            began_s, order = self._launcher.now_s(), self._fitted(order, setup)
            self.job.order(order)
            measurement = self._measure(self.job, setup, order, began_s, 0)
            if measurement is None or (measurement.result.ended and not block.diagnosis):
                continue
            if not self.needs_a_start.isdisjoint(switched):
                raise UnswitchableError
            # Compiling for a few shapes is a one-off cost. After those, it counts.
            is_timed = not (block.checks or block.diagnosis or block.begins_comparison)
            if is_timed and measurement.result.timed.compile_count and self._excuses(key):
                continue
            # A trainer that fetches ahead takes no batch in an epoch's last step.
            if is_timed and self._sees_samples and not (measurement.work.samples or attempt):
                continue
            self._sees_samples |= bool(measurement.work.samples)
            return measurement
        raise self._launcher.failure(TOO_SHORT)

    def go_on(self, setup: Setup, block: Block, may_end: bool = False) -> Measurement | None:
        """Run a block where the job has got to. Unless it `may_end`, its end gives None."""
        if self.job is None or self.job.is_over:
            return None
        order = replace(block, fixes=dict(setup.fixes.items() - self.job.applied.fixes.items()))
        began_s = self._launcher.now_s()
        self.job.order(order)
        measurement = self._measure(self.job, setup, order, began_s, 0)
        return measurement if measurement and (may_end or not measurement.result.ended) else None

    def _excuses(self, key: str) -> bool:
        self._uses[f"compiling with {key}"] += 1
        return self._uses[f"compiling with {key}"] <= MOST_REPEATS

    def _fitted(self, block: Block, setup: Setup) -> Block:
        """Shorten a block so that a job that ends soon still has room for a pair of them."""
        room = self.calls_in_a_start(setup)
        if room == math.inf or block.replay or block.diagnosis:
            return block
        most = max(int(min(room / 2, self._calls_left(setup))) - block.settle_calls, 1)
        timed_calls = min(block.timed_calls, most)
        return replace(block, timed_calls=timed_calls, most_calls=most // timed_calls * timed_calls)

    def _measure(
        self, job: RunningJob, setup: Setup, block: Block, began_s: float, start_patience_s: float
    ) -> Measurement | None:
        self.setup = setup
        patience_s = self._step_patience_s + start_patience_s
        patience_s += sum(FIXES[name].start_s for name in setup.fixes)
        try:
            results, reads = job.results(block, patience_s, self._launcher.now_s() + self.left_s)
        except (JobError, HangError, OutOfTimeError, KeyboardInterrupt) as error:
            job.close()
            is_crowded = self._waiting and job.calls and str(error) in (OUT_OF_MEMORY, KILLED)
            if is_crowded:
                self.most_jobs = len(self._waiting)
                self.close()
                raise CrowdedError from error
            raise
        self.results = results
        self._switched_off |= job.switched_off
        self._incidents |= dict.fromkeys(self._launcher.incidents())
        if job.is_over:
            self._lengths[_key(job.applied)] = job.calls
        if not results or not results[0].timed.steps:
            return None
        measurement = measure(results, reads, self._launcher.now_s() - began_s, self._numbers[job])
        self.needs_a_start.update(name for each in results for name in each.unswitchable)
        self.pauses.add(setup, measurement.result, job.applied.update_ratio)
        if self._step_patience_s == math.inf:
            self._step_patience_s = max(PATIENCE * job.longest_step_s, self.least_patience_s)
        return measurement


def _key(setup: Setup) -> str:
    return " ".join(setup.labels)
