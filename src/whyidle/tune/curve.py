"""Throughput, memory and loss by batch size, and the size at which returns diminish."""

import math

import numpy as np

from whyidle.model.tuning import BatchCurve, CurvePoint, LossCurve
from whyidle.tune import learning
from whyidle.tune.checks import Checks
from whyidle.tune.examination import Entry
from whyidle.tune.measurement import Measurement
from whyidle.tune.work import total

NEAR_THE_BEST = 0.9
MOST_LOSS_POINTS = 60


def draw(plain_label: str, entries: list[Entry], checks: Checks, on_gpu: bool) -> BatchCurve | None:
    ran = [each for each in entries if not each.is_out]
    if not ran:
        return None
    plain = _point(plain_label, [pair[0] for each in ran for pair in each.screening])
    plain.loss, points, speedups = checks.plain_loss, [plain], {plain_label: 1.0}
    for each in ran:
        points.append(point := _point(each.change.labels[0], [own for _, own in each.screening]))
        point.loss = each.loss
        point.learns_as_well = each.learns_less is None if each.training else None
        if each.training and each.learns_less is None:
            speedups[point.fix] = each.ratio
    points.sort(key=lambda each: each.batch_size or 0)
    least = NEAR_THE_BEST * max(speedups.values())
    recommended = next(each.fix for each in points if speedups.get(each.fix, 0) >= least)
    points += [
        CurvePoint(each.change.labels[0], None, failure=each.trial.reason)
        for each in entries
        if each.is_out
    ]
    return BatchCurve(
        points, recommended, round(checks.learning_s, 2), "gpu" if on_gpu else "process"
    )


def _point(label: str, blocks: list[Measurement]) -> CurvePoint:
    work, seconds = total(each.work for each in blocks), sum(each.timed_s for each in blocks)
    return CurvePoint(
        label,
        round(work.samples / work.steps, 1) or None,
        work.samples / seconds or None,
        work.tokens / seconds or None,
        min(each.result.peak_bytes for each in blocks),
    )


def of_losses(plain: Measurement, label: str, run: Measurement) -> LossCurve | None:
    losses = learning.rescaled(plain, run)
    if losses is None:
        return None
    parts = np.array_split(losses, min(len(losses), MOST_LOSS_POINTS))
    at_s = np.cumsum([len(each) for each in parts]) * run.step_s
    means = [float(each.mean()) for each in parts]
    return LossCurve(
        label, at_s.round(4).tolist(), [m if math.isfinite(m) else None for m in means]
    )
