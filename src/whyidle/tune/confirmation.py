"""One last start with the winning fixes, applied as `run --apply` will apply them."""

from whyidle.model.plan import Block
from whyidle.tune import caching, data_checks, losses
from whyidle.tune.examination import Baseline, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.runner import Runner

CHECKED_S = 0.5
TIMED_S = 0.7
MOST_BLOCKS = 6
# Two starts differ by more than two blocks do, and other load only ever slows.
AS_FAST = 0.85
FAR_SLOWER = 0.6


def cost_s(runner: Runner, step_s: float) -> float:
    return 1.15 * runner.start_s + 3 + 20 * step_s


def objection(runner: Runner, first: Examination, best: Baseline) -> str | None:
    entry, plain = best.entry, first.diagnosis
    assert entry is not None and entry.latest is not None
    unit, block = entry.unit, first.rhythm.switched([entry.latest])
    proven_per_s = (entry.latest.per_step(unit) or 1) / entry.step_s
    try:
        checking = Block(3, block.timed_calls, least_s=CHECKED_S, checks=True)
        started = runner.start(best.setup, checking)
        timing = Block(block.settle_calls, block.timed_calls, least_s=TIMED_S, counts=block.counts)
        if "cache" in best.setup.fixes:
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
