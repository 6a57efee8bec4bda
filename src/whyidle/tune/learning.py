"""Whether a trial still learns: step for step on the same batches, or by the clock on others."""

import math

import numpy as np

from whyidle.model.columns import Floats
from whyidle.tune.measurement import Measurement

# On the same batches, a loss is worse when it is higher by its noise, by this share of itself,
# and by this share of what the plain job learnt meanwhile.
ROUNDING_SHARE = 0.01
LEARNT_SHARE = 0.3
# On other batches, noise excuses no more than this share of the loss.
MOST_EXCUSED_SHARE = 0.05
# First losses this far apart are not the same quantity.
COMPARABLE_RATIO = 1.35
STEADIER = 0.75
LAST_PART = 1 / 3
UNSEEN = "its loss could not be compared"

# The loss without the change and with it, and why that is worse, if it is.
Judged = tuple[float | None, float | None, str | None]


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
    error = min(_error(after - before), math.hypot(_error(before), _error(after)))
    error += abs(twin.losses[count // 2 : count].mean() - before.mean())
    learnt = max(float(plain.losses[:3].mean() - before.mean()), 0)
    allowance = 3 * error + ROUNDING_SHARE * abs(before.mean()) + LEARNT_SHARE * learnt
    if after.mean() > before.mean() + allowance:
        return (
            f"it learns less: after {count} steps the loss is {after.mean():.4g}, "
            f"against {before.mean():.4g}"
        )
    return None


def training_s(run: Measurement) -> float:
    """At the steady pace, so that one-off costs count against no arm."""
    return len(run.losses) * run.step_s


def losses_at(plain: Measurement, run: Measurement, seconds: float) -> Floats | None:
    """The run's last losses before that time, on the plain job's scale."""
    losses = rescaled(plain, run)
    if losses is None:
        return None
    done = min(max(round(seconds / run.step_s), 1), len(losses))
    return losses[done - max(round(done * LAST_PART), 1) : done]


def by_training_loss(plain: Measurement, trial: Measurement) -> Judged:
    """For two starts, which cannot share a snapshot or held batches."""
    seconds = min(training_s(plain), training_s(trial))
    before, after = losses_at(plain, plain, seconds), losses_at(plain, trial, seconds)
    if before is None or after is None:
        return None, None, UNSEEN
    noise = 2 * math.hypot(_error(before), _error(after))
    return _judged(float(before.mean()), float(after.mean()), noise, seconds)


def by_held_loss(
    plain: Measurement, twin: Measurement, trial: Measurement, seconds: float
) -> Judged:
    """`plain` and `twin` had trained on different batches, and so show what luck can do."""
    if not len(plain.losses) == len(twin.losses) == len(trial.losses) > 1:
        return None, None, UNSEEN
    before = (plain.losses + twin.losses) / 2
    luck = abs(float(plain.losses.mean() - twin.losses.mean())) / 2
    noise = luck + 2 * float((trial.losses - before).std(ddof=1)) / math.sqrt(len(before))
    return _judged(float(before.mean()), float(trial.losses.mean()), noise, seconds)


def _judged(before: float, after: float, noise: float, seconds: float) -> Judged:
    excused = min(noise, MOST_EXCUSED_SHARE * abs(before)) + ROUNDING_SHARE * abs(before)
    if after <= before + excused:
        return before, after, None
    figures = f"after {seconds:.1f} s the loss is {after:.4g}, against {before:.4g}"
    if after <= before + noise:
        return before, after, f"its loss is too noisy to show that it learns as well: {figures}"
    return before, after, f"it learns less in equal time: {figures}"


def _error(values: Floats) -> float:
    """Of the mean, from the jumps between steps, so that a trend does not count as noise."""
    if len(values) < 2:
        return 0
    return math.sqrt(float(np.square(np.diff(values)).mean()) / 2 / len(values))


def rescaled(plain: Measurement, run: Measurement) -> Floats | None:
    """A loss may be a mean, or a sum over samples, tokens or passes. The first steps tell which."""
    if not len(plain.losses) or not len(run.losses):
        return None

    def divisors(each: Measurement) -> list[Floats]:
        count = len(each.losses)
        samples, tokens, passes = np.maximum(np.array(each.facts.sizes[:count]), 1.0).T
        return [np.ones(count), samples, tokens, passes, np.maximum(tokens / samples, 1)]

    options: list[tuple[Floats, Floats]] = [
        (plain.losses / ours * ours.mean(), run.losses / theirs * ours.mean())
        for ours, theirs in zip(divisors(plain), divisors(run), strict=True)
    ]
    # A loss that grows with the sentences' length is far steadier once that is divided out.
    options.sort(key=lambda pair: _error(pair[0]) >= STEADIER * _error(plain.losses))
    for before, after in options:
        spread = 2 * _error(before[:8]) * math.sqrt(len(before[:8]))
        if abs(after[0] - before[0]) <= (COMPARABLE_RATIO - 1) * abs(before[0]) + spread:
            return after
    return None
