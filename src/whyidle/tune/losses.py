"""Compares the losses of runs: step for step on the same batches, or in the mean on others."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from whyidle.model.columns import Floats
from whyidle.tune.measurement import Measurement

# On the same batches, a loss is worse when it is higher by its noise, by this share of itself,
# and by this share of what the plain job learnt meanwhile.
ROUNDING_SHARE = 0.01
LEARNT_SHARE = 0.3
# First losses this far apart are not the same quantity.
COMPARABLE_RATIO = 1.35
STEADIER = 0.75
LAST_SHARE = 0.1
DOUBLED = ((0.35, 0.5), (0.7, 1))  # Two parts of a stretch.


def stops_learning(
    plain: Measurement, twin: Measurement, trial: Measurement, same_batches: bool
) -> str | None:
    if plain.replicas_agree and trial.replicas_agree is False:
        return "the ranks' weights drift apart, where without it they stay the same"
    if plain.facts.weights_moved and trial.facts.weights_moved is False:
        return "it stops learning: the weights no longer change"
    if np.isfinite(plain.losses).all() and not np.isfinite(trial.losses).all():
        return "it stops learning: the loss is no longer a finite number"
    count = min(len(plain.losses), len(twin.losses), len(trial.losses))
    if not same_batches or count < 4:
        return None
    before, after = plain.losses[count // 2 : count], trial.losses[count // 2 : count]
    error = min(
        standard_error(after - before), math.hypot(standard_error(before), standard_error(after))
    )
    error += abs(twin.losses[count // 2 : count].mean() - before.mean())
    learnt = max(float(plain.losses[:3].mean() - before.mean()), 0)
    allowance = 3 * error + ROUNDING_SHARE * abs(before.mean()) + LEARNT_SHARE * learnt
    if after.mean() > before.mean() + allowance:
        return (
            f"it learns less: after {count} steps the loss is {after.mean():.4g}, "
            f"against {before.mean():.4g}"
        )
    return None


def standard_error(values: Floats) -> float:
    """Return the mean's standard error, from the jumps between steps: a trend is no noise."""
    if len(values) < 2:
        return 0
    return math.sqrt(float(np.square(np.diff(values)).mean()) / 2 / len(values))


@dataclass
class Training:
    """A stretch of training, with the steps before it and the losses that were taken after it."""

    first: Measurement
    trained: Measurement
    held: Measurement

    @property
    def rates(self) -> list[float]:
        return [*self.first.facts.rates, *self.trained.facts.rates]


def _divisors(run: Measurement) -> list[Floats]:
    """Return what each step's loss may be a sum over: nothing, samples, tokens, passes, length."""
    count = len(run.losses)
    sizes = run.facts.sizes[:count] if len(run.facts.sizes) >= count else [(1, 1, 1)] * count
    table = np.array(sizes, float).reshape(-1, 3)
    for column in (each for each in table.T if (each > 0).any()):
        column[column <= 0] = np.median(column[column > 0])  # A first step may go uncounted.
    samples, tokens, passes = np.maximum(table, 1).T
    return [np.ones(count), samples, tokens, passes, np.maximum(tokens / samples, 1)]


def _divisor_kind(plain: Training, run: Training) -> int | None:
    """Tell from the first steps which divisor makes two runs' losses the same quantity."""
    parts = (plain.first, plain.trained, run.first, run.trained, run.held)
    if not all(len(each.losses) for each in parts):
        return None
    scaled = [plain.trained.losses / each * each.mean() for each in _divisors(plain.trained)]
    firsts = [[each.first.losses[0] / n[0] for n in _divisors(each.first)] for each in (plain, run)]
    gaps = [
        abs(math.log(after / before)) if after * before > 0 else math.inf
        for before, after in zip(*firsts, strict=True)
    ]
    # A loss that grows with the sentences' length is far steadier once that is divided out.
    noisy = STEADIER * standard_error(plain.trained.losses)
    for kind in sorted(range(len(scaled)), key=lambda each: standard_error(scaled[each]) >= noisy):
        before, after = (each[kind] for each in firsts)
        early = scaled[kind][:8] / _divisors(plain.trained)[kind].mean()
        spread = 2 * standard_error(early) * math.sqrt(len(early))
        is_near = abs(after - before) <= (COMPARABLE_RATIO - 1) * abs(before) + spread
        # Wild first steps would let any divisor pass, and a wrong one hides a loss that diverges.
        if is_near and gaps[kind] <= min(gaps) + math.log(COMPARABLE_RATIO):
            return kind
    return None


def final_losses(plain: list[Training], run: Training) -> list[float] | None:
    """Return the loss that each plain run came to, and last that of `run`, all on one scale."""
    kind = _divisor_kind(plain[0], run)
    if kind is None:
        return None
    scale = float(_divisors(plain[0].trained)[kind].mean())

    def final(each: Training) -> float:
        losses, divisors = each.held.losses, _divisors(each.held)[kind]
        if not each.held.facts.is_set_aside:  # Each run had other examples, so more are needed.
            last = -math.ceil(LAST_SHARE * len(each.trained.losses))
            losses = np.concatenate([each.trained.losses[last:], losses])
            divisors = np.concatenate([_divisors(each.trained)[kind][last:], divisors])
        elif not each.held.facts.sizes:  # The trainer gave means.
            return float(losses.mean())
        return float(losses.sum() / divisors.sum() * scale)

    return [loss if math.isfinite(loss) else math.inf for loss in map(final, [*plain, run])]


def training_losses(plain: Training, run: Training) -> Floats | None:
    """Return a run's loss at each step of its stretch, on the plain job's scale."""
    kind = _divisor_kind(plain, run)
    if kind is None:
        return None
    scale = _divisors(plain.trained)[kind].mean()
    return run.trained.losses / _divisors(run.trained)[kind] * float(scale)


def widening(plain: list[Training], run: Training) -> float:
    """Return how much a run's training loss rises above the plain job's as the samples double."""

    def fall(each: Training) -> float:
        losses = training_losses(plain[0], each)
        if losses is None:
            return math.nan
        halfway, last = (
            losses[round(a * len(losses)) : round(b * len(losses))] for a, b in DOUBLED
        )
        return float(halfway.mean() - last.mean())

    gap = statistics.fmean(map(fall, plain)) - fall(run)
    return gap if gap > 0 else 0


def learnt_in_last(run: Training, share: float) -> float:
    """Return how far the training loss fell over the last share of a stretch."""
    losses = run.trained.losses
    width, back = math.ceil(LAST_SHARE * len(losses)), round(share * len(losses))
    earlier = losses[: len(losses) - back][-width:]
    return max(float(earlier.mean() - losses[-width:].mean()), 0)
