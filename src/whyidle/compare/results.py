"""Decides whether two jobs computed the same, step by step.

The losses and the weights decide. The batches only explain, since a right edit may pad them less
or convert them later. Rounding starts small and grows, whereas a fault appears all at once.
"""

import itertools
import math
import statistics
from dataclasses import dataclass

from whyidle.compare.arrays import batches_difference, output_gaps
from whyidle.compare.history import History, update_gap
from whyidle.model.comparison import Difference, Results

# What rounding does to one loss at the same weights, with 32 bits and with fewer.
ROUNDING = (2e-5, 1e-2)
# Once the weights differ at all, a unit that switches on or off moves the loss by up to this.
LATER_ROUNDING, GROWTH_PER_STEP = 3e-3, 3
SUDDEN = 50  # Times the largest gap so far.
DRIFTED = 0.1  # With an allowance this large, single steps show nothing.
OWN_SPREAD = 10
UPDATE_GAPS = (0.02, 0.5)
# After rounding, evaluation differs by more than training does, through running statistics.
OUTPUT_ROUNDING, LATER_OUTPUT_ROUNDING = 1e-4, 0.2
OTHER_SCALE = 0.2
FETCHED_AHEAD = 3
SAME_LEARNING, FEWEST_MEAN_STEPS = 0.15, 16
OPTIONS = {"lr": "learning rate", "weight_decay": "weight decay"}


@dataclass
class Agreement:
    results: Results | None  # None if nothing could be compared.
    steps: int
    difference: Difference | None = None
    drifted_at: int | None = None  # From this step, only the mean loss was compared.
    batches_differ_at: int | None = None
    has_unmatched_outputs: bool = False
    repeats: bool | None = None  # Whether the old job does, up to rounding.
    has_low_precision: bool = False
    full_precision_steps: int = 0  # Over which the two then agreed in 32 bits as well.


def agreement(old: History, new: History, repeat: History | None = None) -> Agreement:
    """Compare two jobs. A `repeat` of the old one shows how much that differs from itself."""
    own = agreement(old, repeat).difference if repeat else None
    pair = _Pair(old, new, repeat, has_random_outputs=bool(own and own.what == "outputs"))
    first, results = pair.first_difference(), pair.results()
    found = Agreement(results, min(old.last_step, new.last_step), first, pair.drifted_at)
    found.batches_differ_at = pair.batches.step if pair.batches else None
    found.has_unmatched_outputs = pair.has_random_outputs or None in pair.outputs.values()
    found.has_low_precision = old.has_low_precision or new.has_low_precision
    found.repeats = (own is None or pair.has_random_outputs) if repeat else None
    if repeat and own and not found.repeats and own.step <= (first or own).step:
        # Only what the old job does repeat can be compared step by step.
        steady = (each(old, new) for each in (_sizes, _options, _length) if not each(old, repeat))
        found.difference = next(filter(None, steady), _mean_losses(old, new, repeat))
        shared = old.losses.keys() & new.losses.keys() & repeat.losses.keys()
        found.results = "close" if len(shared) >= FEWEST_MEAN_STEPS else None
    found.results = "different" if found.difference else found.results
    return found


class _Pair:
    """All the gaps between two jobs."""

    def __init__(
        self, old: History, new: History, repeat: History | None, has_random_outputs: bool
    ) -> None:
        self._old, self._new, self._repeat = old, new, repeat
        self.has_random_outputs = has_random_outputs
        low = old.has_low_precision or new.has_low_precision
        self._rounding, self._updates = ROUNDING[low], update_gap(old, new)
        self._moves_alike = self._updates is not None and self._updates[1] <= UPDATE_GAPS[low]
        self._gaps = _loss_gaps(old, new, may_rescale=self._moves_alike)
        self._checked = old.checksums.keys() & new.checksums.keys()
        self._unlike = sorted(n for n in self._checked if old.checksums[n] != new.checksums[n])
        apart = [step for step, has_ended in self._unlike if not has_ended]
        self._same_until = min([*apart, *filter(self._gaps.get, self._gaps)], default=math.inf)
        own_gaps = _loss_gaps(old, repeat) if repeat else {}
        self._jump, self.drifted_at = _first_jump(self._gaps, self._rounding, own_gaps)
        self.batches = batches_difference(old, new, ROUNDING[0])
        self.outputs = {} if has_random_outputs else output_gaps(old, new)

    def results(self) -> Results | None:
        """Return how close they are, if they have no difference."""
        outputs = [each for each in self.outputs.values() if each is not None]
        if not (self._gaps or self._checked or outputs):
            return None
        return "close" if self._same_until < math.inf or any(outputs) else "identical"

    def first_difference(self) -> Difference | None:
        old, new, batches = self._old, self._new, self.batches
        found = [
            _length(old, new),
            self._of_outputs(),
            _options(old, new) if self._same_until < math.inf else None,
            _jump(old, new, self._jump) if self._jump else None,
            batches if batches and self._has_effect(batches) else None,
            _mean_losses(old, new, self._repeat) if self.drifted_at else None,
            self._of_weights(),
        ]
        first = min(filter(None, found), key=lambda each: each.step, default=None)
        return first and _explained(first, batches, old, new)

    def _has_effect(self, batches: Difference) -> bool:
        """Whether other batches count, although the losses differ no more than by rounding."""
        begin_together = 1 < batches.step <= self._same_until <= batches.step + FETCHED_AHEAD
        shapes = (
            [[each.shape for each in batch.sketches] for batch in side.batches]
            for side in (self._old, self._new)
        )
        has_same_shapes = all(one == other for one, other in zip(*shapes, strict=False))
        return (begin_together and has_same_shapes) or batches.step >= (self.drifted_at or math.inf)

    def _of_weights(self) -> Difference | None:
        if self._updates and not self._moves_alike:
            step = self._updates[0]
            return Difference(
                step, "weights", f"the weights are updated differently, by step {step}"
            )
        if not self._unlike:
            return None
        step, has_ended = self._unlike[0]
        if has_ended and self._same_until == math.inf:  # As when the best weights are loaded.
            return Difference(step, "weights", "the weights differ once the job has ended")
        is_rounding = self._gaps or (self._moves_alike and step <= max(self._old.weights))
        return (
            None
            if is_rounding
            else Difference(step, "weights", f"the weights differ by step {step}")
        )

    def _of_outputs(self) -> Difference | None:
        most = max(ROUNDING[0] * SUDDEN, self._rounding)
        drifted_at = next((step for step, each in self._gaps.items() if each > most), math.inf)
        exact = min(OUTPUT_ROUNDING * self._rounding / ROUNDING[0], LATER_OUTPUT_ROUNDING)
        for step, each in self.outputs.items():
            allowed = exact if step < self._same_until else LATER_OUTPUT_ROUNDING
            if step < drifted_at and (each or 0) > allowed:
                where = "at" if self._old.is_inference else "in the evaluation after"
                return Difference(
                    step, "outputs", f"the model's outputs differ {where} step {step}"
                )
        return None


def _loss_gaps(old: History, new: History, may_rescale: bool = False) -> dict[int, float]:
    """Return each step's gap as a share of the mean loss so far, since one loss may be near 0."""
    before, after = old.losses, new.losses
    steps = sorted(before.keys() & after.keys())
    scale = before[steps[0]] / after[steps[0]] if steps and after[steps[0]] else 1
    # One side may take a sum where the other takes a mean, and still update alike.
    scale = scale if may_rescale and abs(scale - 1) > OTHER_SCALE else 1
    sums = itertools.accumulate(abs(before[each]) for each in steps)
    return {
        step: abs(before[step] - scale * after[step]) / (max(total / count, abs(before[step])) or 1)
        for count, (step, total) in enumerate(zip(steps, sums, strict=True), 1)
    }


def _first_jump(
    gaps: dict[int, float], rounding: float, own_gaps: dict[int, float]
) -> tuple[int | None, int | None]:
    """Return the first step whose gap is no rounding, or else the one where that stops showing."""
    floor, largest, own = rounding, 0.0, 0.0
    for step, each in gaps.items():
        own = max(own, own_gaps.get(step, 0))
        allowed = max(floor, SUDDEN * largest, OWN_SPREAD * own)
        if each > allowed:
            return step, None
        largest = max(largest, each)
        if max(largest, own) * SUDDEN > max(DRIFTED, SUDDEN * rounding):
            return None, step
        if largest:
            floor = max(min(GROWTH_PER_STEP * floor, LATER_ROUNDING), rounding)
    return None, None


def _jump(old: History, new: History, step: int) -> Difference:
    figures = f"{new.losses[step]:.6g} against {old.losses[step]:.6g}"
    return Difference(step, "losses", f"the losses differ from step {step} ({figures})")


def _mean_losses(old: History, new: History, repeat: History | None) -> Difference | None:
    """Compare the later half of the losses, where single steps cannot be."""
    before, after = old.losses, new.losses
    steps = sorted(before.keys() & after.keys())
    if len(steps) < FEWEST_MEAN_STEPS:
        return None
    later = steps[len(steps) // 2 :]
    mean, own_mean = (statistics.fmean(each[n] for n in later) for each in (before, after))
    jumps = [before[b] - before[a] for a, b in itertools.pairwise(later)]
    spread = math.sqrt(statistics.fmean(each * each for each in jumps) / len(later))
    again = repeat.losses if repeat else {}
    if repeated := [each for each in steps if each in again][-len(later) :]:
        spread = max(spread, abs(statistics.fmean(again[n] - before[n] for n in repeated)))
    learnt = abs(statistics.fmean(before[each] for each in steps[:3]) - mean)
    if abs(own_mean - mean) <= 3 * spread + SAME_LEARNING * min(learnt, abs(mean)):
        return None
    figures = f"{own_mean:.4g} against {mean:.4g}"
    return Difference(later[0], "losses", f"the mean loss from step {later[0]} is {figures}")


def _length(old: History, new: History) -> Difference | None:
    shorter, longer = sorted((old, new), key=lambda each: each.last_step)
    if not shorter.has_ended or shorter.last_step == longer.last_step:
        return None
    which, step = ("old", "new")[shorter is new], shorter.last_step
    return Difference(
        step + 1, "length", f"the {which} job ends after step {step}, and the other goes on"
    )


def _options(old: History, new: History) -> Difference | None:
    for step in sorted(old.steps.keys() & new.steps.keys()):
        before, after = old.steps[step].options, new.steps[step].options
        for name in sorted(before.keys() & after.keys()):
            if not math.isclose(before[name], after[name], rel_tol=1e-4, abs_tol=1e-12):
                figures = f"{after[name]:.4g} against {before[name]:.4g}"
                return Difference(
                    step, "optimizer", f"the {OPTIONS[name]} differs from step {step} ({figures})"
                )
    return None


def _sizes(old: History, new: History) -> Difference | None:
    for step in sorted(old.steps.keys() & new.steps.keys()):
        before, after = old.steps[step].samples, new.steps[step].samples
        if before != after and min(before, after) > 0:
            return Difference(step, "size", f"step {step} has {after} samples against {before}")
    return None


def _explained(
    first: Difference, batches: Difference | None, old: History, new: History
) -> Difference:
    """Name the cause of a difference, where the batches or the random draws differed by then."""
    if first.what in ("outputs", "length") and not (batches and batches.step > 1):
        return first
    # Batches that differed from the start, and long made no difference, are only in another form.
    is_cause = (
        batches
        and batches.step <= first.step
        and (batches.step > 1 or first.step <= FETCHED_AHEAD + 1)
    )
    cause = batches if batches and is_cause else first
    if (sizes := _sizes(old, new)) and sizes.step <= cause.step:
        return sizes
    steps = sorted(each for each in old.steps.keys() & new.steps.keys() if each <= cause.step)
    draws = [old.steps[each].draws != new.steps[each].draws for each in steps]
    if (
        cause.what not in ("losses", "batches")
        or not draws
        or not draws[-1]
        or (all(draws[-FETCHED_AHEAD - 1 :]) and len(draws) > FETCHED_AHEAD)
    ):
        return cause
    return Difference(cause.step, "draws", f"{cause.message}, and so do the random draws")
