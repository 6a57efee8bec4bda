"""How long each kind of block is."""

import math
from dataclasses import dataclass

import numpy as np

from whyidle.account.steps import STALL_MARGIN_NS, step_times
from whyidle.model.cause import Cause
from whyidle.model.columns import Mask
from whyidle.model.plan import Block, Diagnosis
from whyidle.model.recording import Run
from whyidle.tune.measurement import Measurement

SLOW_STEP_S = 0.1
# The full hooks would be a noticeable part of a shorter step.
SHORT_STEP_S = 0.02
SWITCHED_S = 0.15
STARTED_S = 2.0
TURN_S = 0.3
# A worker's wait for storage goes on while it is suspended, which gains it part of a batch.
BATCHES_PER_WORKER, LONGEST_TURN_S = 12, 3.0
CHECKED_S = 3.0
# Start-up is paid on every start, so beside a long one more steps are nearly free.
SHARE_OF_START = 0.2
LONGEST_PERIOD_S, LONGEST_PAUSE_PERIOD_S = 3.0, 1.5
LONGEST_WHOLE_EPOCH_S = 0.8
FEWEST_STARTED_CALLS = 8
DIAGNOSED_CALLS = 27


def for_diagnosis(left_s: float, kind: Diagnosis, checks: bool) -> Block:
    return Block(
        settle_calls=3,
        timed_calls=3,
        least_calls=DIAGNOSED_CALLS,
        least_s=3 if checks else 1.5,
        most_s=left_s / 5,
        checks=checks,
        diagnosis=kind,
        keeps_snapshot=True,
    )


@dataclass(frozen=True)
class Rhythm:
    """What a diagnosis showed of the job's steps."""

    step_s: float
    period_calls: int  # How often a slow step recurs, so that each block has its share of them.
    is_uniform: bool  # Whether every step has the same work, which then need not be counted.
    pause_calls: int = 0  # How often it evaluates or collects experience, if that fits a block.

    @property
    def settle_calls(self) -> int:
        return 1 if self.step_s > SLOW_STEP_S else 2

    def switched(self, latest: list[Measurement], spans_a_pause: bool = False) -> Block:
        """Size an arm's next block, from its latest one and then those of the other arms."""
        if spans_a_pause:
            return Block(self.settle_calls, self.pause_calls)
        own = latest[0]
        workers = max(own.loader.workers, 1) if own.loader and own.loader.identity else 1
        # Workers deliver in turn, so only whole turns are timed.
        multiple = math.lcm(workers // math.gcd(workers, own.result.batches_per_step), self._period)
        multiple = multiple if multiple * own.call_s < LONGEST_PERIOD_S else workers
        if own.result.graph_runtime and own.loader and own.loader.epoch_batches:
            # There the start of an epoch is not timed apart, so a short one is run whole.
            epoch = math.ceil(own.loader.epoch_batches * own.result.timed.calls / own.work.steps)
            multiple = epoch if epoch * own.call_s < LONGEST_WHOLE_EPOCH_S else multiple
        # Arms that may be equal must be timed alike.
        call_s = max(each.call_s for each in latest if each.call_s < 2 * own.call_s)
        calls = multiple * math.ceil(SWITCHED_S / 3 / call_s / multiple)
        counts = not self.is_uniform or own.call_s > SHORT_STEP_S
        return Block(self.settle_calls, calls, least_s=SWITCHED_S, counts=counts)

    @property
    def _period(self) -> int:
        return self.period_calls if self.period_calls * self.step_s < LONGEST_PERIOD_S else 1

    def started(self, start_s: float, least_s: float = STARTED_S, checks: bool = False) -> Block:
        calls = math.lcm(FEWEST_STARTED_CALLS // (2 if self.step_s > 1 else 1), self._period)
        calls = calls if calls * self.step_s < 2 * LONGEST_PERIOD_S else max(self._period, 4)
        least_s = max(least_s, SHARE_OF_START * start_s)
        return Block(2 * self.settle_calls + 1, calls, least_s=least_s, checks=checks)


def calls_in_a_turn(latest: list[Measurement]) -> int:
    """Size a turn in which the slowest of some jobs takes the usual time."""
    calls = math.ceil(TURN_S / max(each.call_s for each in latest))
    return max(calls, *map(least_calls_in_a_turn, latest))


def least_calls_in_a_turn(latest: Measurement) -> int:
    workers = latest.loader.workers if latest.loader and latest.loader.identity else 0
    calls = BATCHES_PER_WORKER * workers / latest.result.batches_per_step
    return max(math.floor(min(calls, LONGEST_TURN_S / latest.call_s)), 1)


def rhythm_of(run: Run, diagnosis: Measurement) -> Rhythm:
    times = step_times(run)
    lengths_ns = times.unpaused_ns - times.hooked_ns[Cause.INPUT]
    if not times.steady.any():
        return Rhythm(diagnosis.step_s, 1, False)
    step_s = float(times.unpaused_ns[times.steady].mean()) / 1e9
    usual_ns = np.median(lengths_ns[times.steady])
    period = _period_of(times.steady & (lengths_ns > 3 * usual_ns + STALL_MARGIN_NS))
    pause_calls = _period_of(times.paused_ns > 0)
    if pause_calls * times.total_ns[times.steady].mean() / 1e9 > LONGEST_PAUSE_PERIOD_S:
        pause_calls = 0
    steps = run.steps.take(times.steady)
    sizes = (steps.samples, steps.tokens, steps.positions)
    is_uniform = all((each == each.max()).mean() > 0.95 for each in sizes)
    steps_per_call = diagnosis.work.steps / diagnosis.result.timed.calls
    if steps_per_call != 1:
        return Rhythm(step_s, 1, bool(is_uniform))
    return Rhythm(step_s, period or 1, bool(is_uniform), pause_calls)


def _period_of(marked: Mask) -> int:
    """Return after how many steps a marked one recurs, or 0 if that is irregular."""
    gaps = np.diff(np.flatnonzero(marked))
    period = int(np.median(gaps)) if len(gaps) >= 2 else 0
    return period if period and np.count_nonzero(gaps % period == 0) >= 0.7 * len(gaps) else 0
