"""Decides whether two jobs computed the same, step by step.

The losses and the weights decide. The batches only explain, since a right edit may pad them less
or convert them later. Rounding starts small and grows, whereas a fault appears all at once.
"""

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from whyidle.compare.history import History, content_gap, gap, joined, update_gap
from whyidle.model.comparison import Difference, Results
from whyidle.model.fingerprints import Arrays, Sketch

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
ORDINALS = ("first", "second", "third", "fourth", "fifth")
OPTIONS = {"lr": "learning rate", "weight_decay": "weight decay"}


@dataclass
class Agreement:
    results: Results | None  # None if nothing could be compared.
    steps: int
    difference: Difference | None = None
    drifted_at: int | None = None  # From this step, only the mean loss was compared.
    batches_differ_at: int | None = None
    repeats: bool | None = None  # Whether the old job does, up to rounding.


def agreement(old: History, new: History, repeat: History | None = None) -> Agreement:
    """Compare two jobs. A `repeat` of the old one shows how much that differs from itself."""
    own = agreement(old, repeat) if repeat else None
    low, steps = old.has_low_precision or new.has_low_precision, min(old.last_step, new.last_step)
    updates = update_gap(old, new)
    moves_alike = updates is not None and updates[1] <= UPDATE_GAPS[low]
    gaps = _loss_gaps(old, new, may_rescale=moves_alike)
    checksums = {
        n: old.checksums[n] == new.checksums[n] for n in old.checksums if n in new.checksums
    }
    apart = [
        *(n for n, each in gaps.items() if each),
        *(n[0] for n in checksums if not checksums[n]),
    ]
    same_until = min(apart, default=math.inf)
    jump, drifted_at = _first_jump(gaps, ROUNDING[low], _loss_gaps(old, repeat) if repeat else {})
    batches = _batches(old, new, ROUNDING[low])
    found = [
        _length(old, new),
        _outputs(old, new, same_until, ROUNDING[low]),
        _options(old, new) if apart else None,
        _jump(old, new, jump) if jump else None,
        batches if batches and batches.step >= (drifted_at or math.inf) else None,
        _mean_losses(old, new, repeat) if drifted_at else None,
    ]
    if updates and not moves_alike:
        message = f"the weights are updated differently, by step {updates[0]}"
        found.append(Difference(updates[0], "weights", message))
    elif not (gaps or (moves_alike and same_until <= min(old.weights, default=0) + FETCHED_AHEAD)):
        found += [
            Difference(n, "weights", f"the weights differ by step {n}") for n in sorted(apart)[:1]
        ]
    first = min(filter(None, found), key=lambda each: each.step, default=None)
    first = first and _explained(first, batches, old, new)
    if repeat and own and own.difference and own.difference.step <= (first or own.difference).step:
        steady = (
            check(old, new) for check in (_sizes, _options, _length) if not check(old, repeat)
        )
        first, drifted_at = next(filter(None, steady), _mean_losses(old, new, repeat)), 1
    outputs = _output_gaps(old, new)
    results: Results | None = "close" if apart or any(each for _, each in outputs) else "identical"
    results = "different" if first else results if gaps or checksums or outputs else None
    repeats = own.results != "different" if own else None
    return Agreement(results, steps, first, drifted_at, batches.step if batches else None, repeats)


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
    series = [each.losses for each in (old, new, repeat) if each]
    steps = sorted(set.intersection(*map(set, series)))
    if len(steps) < FEWEST_MEAN_STEPS:
        return None
    later = steps[len(steps) // 2 :]
    before, after, *again = (statistics.fmean(each[n] for n in later) for each in series)
    jumps = [series[0][b] - series[0][a] for a, b in itertools.pairwise(later)]
    error = math.sqrt(statistics.fmean(each * each for each in jumps) / len(later))
    learnt = abs(statistics.fmean(series[0][n] for n in steps[:3]) - before)
    spread = max([error, *(abs(each - before) for each in again)])
    if abs(after - before) <= 3 * spread + SAME_LEARNING * min(learnt, abs(before)):
        return None
    figures = f"{after:.4g} against {before:.4g}"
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


def _batches(old: History, new: History, rounding: float) -> Difference | None:
    pairs = list(zip(old.batches, new.batches, strict=False))
    for index, (before, after) in enumerate(pairs):
        step, opening = min(before.step, after.step), "the batches differ from step"
        if len(before.sketches) != len(after.sketches):
            return Difference(step, "batches", f"{opening} {step}, in their number of tensors")
        for place, (one, other) in enumerate(zip(before.sketches, after.sketches, strict=True)):
            if gap(one, other) <= rounding:
                continue
            if _is_reordered(pairs[index:]):
                return Difference(
                    step, "order", f"the samples come in another order from step {step}"
                )
            nth = f"{ORDINALS[place]} tensor" if place < len(ORDINALS) else f"tensor {place + 1}"
            which = f"tensor {one.name!r}" if one.name else nth
            shapes = " against ".join("×".join(map(str, each.shape)) for each in (other, one))
            shapes = f" ({shapes})" * (one.shape != other.shape)
            return Difference(step, "batches", f"{opening} {step}, in their {which}{shapes}")
    return None


def _is_reordered(pairs: list[tuple[Arrays, Arrays]]) -> bool:
    """Whether the batches up to some later point hold the same values, as at an epoch's end."""
    sums: list[list[Sketch]] = []
    for pair in pairs:
        if len({len(each) for each in (*sums, pair[0].sketches, pair[1].sketches)}) > 1:
            return False
        added = [each.sketches for each in pair]
        sums = (
            [
                [joined([*both]) for both in zip(*side, strict=True)]
                for side in zip(sums, added, strict=True)
            ]
            if sums
            else added
        )
        if all(
            a.shape == b.shape and content_gap(a, b) < 1e-11 for a, b in zip(*sums, strict=True)
        ):
            return True
    return False


def _output_gaps(old: History, new: History) -> list[tuple[int, float]]:
    """Compare what the models gave, however that was divided into batches."""
    before, after = _grouped(old, new), _grouped(new, old)
    gaps = []
    for key in sorted(before.keys() & after.keys()):
        ones, others = ([each.sketches[0] for each in side[key]] for side in (before, after))
        step = before[key][0].step + old.is_inference
        if [each.shape for each in ones] == [each.shape for each in others]:
            gaps.append((step, max(map(gap, ones, others))))
        elif len({each.shape[1:] for each in (*ones, *others)}) == 1:
            one, other = joined(ones), joined(others)
            gaps.append((step, content_gap(one, other) if one.shape == other.shape else 1))
    return gaps


def _grouped(own: History, other: History) -> dict[int, list[Arrays]]:
    """Group outputs by evaluation or, in inference, until both jobs have given as many rows."""
    keys = [each.step for each in own.outputs]
    if own.is_inference:
        rows, others = (
            [*itertools.accumulate(joined(n.sketches).shape[0] for n in each.outputs)]
            for each in (own, other)
        )
        ends = sorted({*rows} & {*others})
        keys = [bisect.bisect_left(ends, each) for each in rows if ends and each <= ends[-1]]
    groups = defaultdict(list)
    for key, each in zip(keys, own.outputs, strict=False):
        groups[key].append(each)
    return groups


def _outputs(old: History, new: History, same_until: float, rounding: float) -> Difference | None:
    for step, each in _output_gaps(old, new):
        is_exact = step < same_until
        allowed = OUTPUT_ROUNDING * rounding / ROUNDING[0] if is_exact else LATER_OUTPUT_ROUNDING
        drifted = not is_exact and _largest_gap(old, new, step) > max(
            ROUNDING[0] * SUDDEN, rounding
        )
        if each > min(allowed, LATER_OUTPUT_ROUNDING) and not drifted:
            where = (
                f"in the evaluation after step {step}"
                if not old.is_inference
                else f"at step {step}"
            )
            return Difference(step, "outputs", f"the model's outputs differ {where}")
        if drifted:
            break
    return None


def _largest_gap(old: History, new: History, last_step: int) -> float:
    return max((n for step, n in _loss_gaps(old, new).items() if step <= last_step), default=0)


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
