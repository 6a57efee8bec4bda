"""One last start with the winning fixes, applied as `run --apply` will apply them."""

import contextlib
import math

from whyidle.fixes import FIXES
from whyidle.model.plan import Block
from whyidle.tune import caching, data_checks, losses
from whyidle.tune.examination import Baseline, Entry, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.pauses import FEWEST_EVALUATIONS
from whyidle.tune.runner import Runner

CHECKED_S = 0.5
TIMED_S = 0.7
MOST_BLOCKS = 6
# Two starts differ by more than two blocks do, and other load only ever slows.
AS_FAST = 0.85
FAR_SLOWER = 0.6
EPOCH_MARGIN, LONGEST_EPOCHS_S = 1.3, 90.0


def needs_a_start(winner: Entry) -> bool:
    """Whether a winner has yet to run from a job's first step with all its fixes in force."""
    trained = winner.from_start and winner.from_start.trained
    return winner.is_switched and not (trained and not trained.obstacles)


def cost_s(runner: Runner, step_s: float) -> float:
    return 1.15 * runner.start_s + 3 + 20 * step_s


def _evaluations_wanted(way: Baseline) -> int:
    return FEWEST_EVALUATIONS if way.entry is None or caching.fills_first(way.setup) else 1


def reaching_evaluation_s(first: Examination, way: Baseline) -> float:
    epoch_s = (first.diagnosis.epoch_steps or math.inf) * first.rhythm.step_s / way.gain.speedup
    return EPOCH_MARGIN * epoch_s * _evaluations_wanted(way)


def time_evaluations(runner: Runner, first: Examination, best: Baseline) -> str | None:
    """Train past an epoch's end with the winning fixes and without. Return why they fail, if so."""
    try:
        _reach_evaluations(runner, first, best)
    except JobError as error:
        return f"at an epoch's end, {error.reason}"
    is_changed = any(FIXES[name].reaches_evaluation for name in best.setup.fixes)
    if is_changed and runner.pauses.evaluations_with(best.setup):
        with contextlib.suppress(JobError):
            _reach_evaluations(runner, first, first.baseline)
    return None


def _reach_evaluations(runner: Runner, first: Examination, way: Baseline) -> None:
    wanted = _evaluations_wanted(way) - runner.pauses.evaluations_with(way.setup)
    needed_s = reaching_evaluation_s(first, way) + runner.start_s * (not runner.turn_to(way.setup))
    if wanted <= 0 or needed_s > min(runner.left_s, LONGEST_EPOCHS_S):
        return
    calls = math.ceil((first.diagnosis.epoch_steps or 0) / way.setup.update_ratio)
    runner.run(way.setup, Block(0, 1, counts=False), applied=True)
    for _ in range(wanted):  # A block for each, so that each is timed apart.
        runner.go_on(way.setup, Block(0, calls, counts=False), may_end=True)


def objection(runner: Runner, first: Examination, best: Baseline) -> str | None:
    entry, plain = best.entry, first.diagnosis
    assert entry is not None and entry.latest is not None
    unit, block = entry.unit, first.rhythm.switched([entry.latest])
    proven_per_s = (entry.latest.per_step(unit) or 1) / entry.step_s
    try:
        checking = Block(3, block.timed_calls, least_s=CHECKED_S, checks=True)
        started = runner.start(best.setup, checking)
        timing = Block(block.settle_calls, block.timed_calls, least_s=TIMED_S, counts=block.counts)
        if caching.fills_first(best.setup):
            runner.go_on(best.setup, Block(caching.filling_calls(started), 1))
        latest, per_s = started, started.rate_per_s(unit) or 0
        for _ in range(MOST_BLOCKS):
            if per_s >= AS_FAST * proven_per_s and not latest.obstacles:
                break
            if runner.job is None or runner.job.is_over or runner.left_s < 2 * TIMED_S:
                break
            latest = runner.run(best.setup, timing, applied=True)
            per_s = max(per_s, latest.rate_per_s(unit) or 0)
    except JobError as error:
        return error.reason
    same_batches = best.risk != "optimisation" and not data_checks.batches_differ(plain, started)
    if fault := losses.stops_learning(plain, plain, started, same_batches):
        return fault
    if latest.obstacles:
        return "; ".join(latest.obstacles.values())
    plain_per_s = (plain.per_step(unit) or 1) / first.rhythm.step_s
    if per_s >= FAR_SLOWER * proven_per_s or per_s >= best.gain.low * plain_per_s:
        return None
    if runner.left_s > cost_s(runner, first.rhythm.step_s):  # Other load would slow both alike.
        plain_per_s = runner.start(first.baseline.setup, timing).rate_per_s(unit) or plain_per_s
        if per_s >= AS_FAST * best.gain.low * plain_per_s:
            return None
    return f"it reached only {per_s / proven_per_s:.0%} of the pace that it had in its trial"
