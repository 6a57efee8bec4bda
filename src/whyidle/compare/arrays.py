"""Compares two jobs' batches, and their models' outputs."""

import bisect
import itertools
import math
from collections import defaultdict

from whyidle.compare.history import History, content_gap, gap, joined
from whyidle.model.comparison import Difference
from whyidle.model.fingerprints import Arrays, Sketch

ORDINALS = ("first", "second", "third", "fourth", "fifth")
SAME_CONTENT = 1e-6


def batches_difference(old: History, new: History, rounding: float) -> Difference | None:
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


def output_gaps(old: History, new: History) -> dict[int, float | None]:
    """Compare by step what the models gave, in any batches. None is for other shapes of rows."""
    before, after = _grouped(old, new), _grouped(new, old)
    gaps: dict[int, float | None] = {}
    for key in sorted(before.keys() & after.keys()):
        ones, others = ([each.sketches[0] for each in side[key]] for side in (before, after))
        one, other = joined(ones), joined(others)
        found: float | None = content_gap(one, other) if one.shape == other.shape else 1
        if [each.shape for each in ones] == [each.shape for each in others]:
            is_reordered = content_gap(one, other) < SAME_CONTENT
            found = min(max(map(gap, ones, others)), SAME_CONTENT if is_reordered else math.inf)
        elif len({each.shape[1:] for each in (*ones, *others)}) > 1:
            found = None
        step = before[key][0].step + old.is_inference
        gaps[step] = found if found is None else max(found, gaps.get(step) or 0)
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
