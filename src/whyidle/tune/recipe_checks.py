"""Reads a recipe back from a job that ran with it, since half a recipe would do harm."""

import numpy as np

from whyidle.fixes.recipe import Recipe
from whyidle.fixes.setup import plan_of
from whyidle.tune.examination import Entry
from whyidle.tune.losses import Training
from whyidle.tune.stretches import Stretch

LONGER = 1.15
SAME_RATE = 1.35
SAME_RATE_SHARE_OF_PEAK = 0.05
SCHEDULE_SLACK_UPDATES = 3
UNTOLD = "whether the run is counted in epochs or in updates could not be told"
FIXED_COUNT = "the run is counted in updates, and no way to change their number was found"


def fault(
    entry: Entry, ratio: float, stretch: Stretch, plain: Training, run: Training
) -> str | None:
    """Return why the user could not follow this recipe, if so. `ratio` is of samples an update."""
    if ratio == 1:
        return None
    terms = stretch.runner.terms
    seen = (run.trained.per_step("samples") or 0) / (plain.trained.per_step("samples") or 1)
    if seen and not ratio / LONGER**2 < seen < ratio * LONGER**2:
        return "the change to the job's own batch size did not take effect"
    recipe, reader = Recipe(entry.setup, terms), stretch.examined.terms_reader
    readings, edited = stretch.runner.readings, plan_of(recipe.applied()).sources
    own_steps = reader.read(readings, run.first.result, edited).length.steps if readings else None
    if own_steps and terms.length.steps:
        if own_steps * ratio > LONGER * terms.length.steps + ratio:
            return FIXED_COUNT
    elif terms.length.counted_in == "updates" and (
        not terms.can_shorten or len(entry.change.flags) > 1
    ):
        return FIXED_COUNT
    if terms.length.counted_in is None and not (entry.change.flags and own_steps):
        return UNTOLD
    is_edited = "lr_scale" in recipe.names
    scale = float(entry.setup.fixes["lr_scale"]) if is_edited else None
    if len(entry.change.flags) > 1 or _has_same_schedule(plain.rates, run.rates, ratio, scale):
        return None
    return "the job's schedule of learning rates could not be made to follow it"


def _has_same_schedule(
    plain: list[float], own: list[float], ratio: float, scale: float | None
) -> bool:
    """Whether the rates are the plain job's after the same samples, times `scale` or any factor."""
    if not (any(own) and any(plain)):
        return True
    scale = scale or max(own) / max(plain)
    before, after = np.array(plain), np.array(own) / scale
    margin = SAME_RATE_SHARE_OF_PEAK * before.max()
    if np.count_nonzero(np.diff(before)) < SCHEDULE_SLACK_UPDATES * 4:
        # Rare changes may answer to a validation loss, which no two runs share.
        before, after, ratio = before.max(keepdims=True), after.max(keepdims=True), 1
    for step, rate in enumerate(after):
        first, last = (round((step + n * SCHEDULE_SLACK_UPDATES) * ratio) for n in (-1, 1))
        near = before[min(max(first, 0), len(before) - 1) : last + 1]
        if not near.min() / SAME_RATE - margin <= rate <= near.max() * SAME_RATE + margin:
            return False
    return True
