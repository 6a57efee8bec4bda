"""Throughput, memory and loss by batch size, and the loss over time."""

import math

import numpy as np

from whyidle.model.report import Throughput
from whyidle.model.tuning import BatchCurve, CurvePoint, LossCurve
from whyidle.tune.examination import Baseline, Entry
from whyidle.tune.learning import Learning
from whyidle.tune.losses import Training, training_losses
from whyidle.tune.measurement import Measurement
from whyidle.tune.work import total

MOST_LOSS_POINTS = 60


def draw(
    plain_label: str,
    entries: list[Entry],
    learning: Learning,
    winners: list[Baseline],
    baseline: Baseline,
    before: Throughput,
) -> BatchCurve | None:
    ran = [each for each in entries if not each.is_out]
    if not ran:
        return None
    plain = _point(plain_label, [pair[0] for each in ran for pair in each.screening])
    plain.loss, points, recommended = learning.plain_loss, [plain], plain_label
    # A machine's pace drifts, so each size is drawn at its own gain over the report's one baseline.
    _rescale(plain, baseline.gain.speedup, before)
    for each in ran:
        points.append(point := _point(" ".join(each.change.labels), [n for _, n in each.screening]))
        gain = each.trial.speedup or each.ratio
        _rescale(point, gain * (baseline.gain.speedup if each.trial.against else 1), before)
        if each.training:
            point.loss, point.learns_as_well = each.trial.loss, each.learns_less is None
    if won := [each.entry for each in winners if each.entry and each.entry in ran]:
        recommended = " ".join(max(won, key=lambda each: each.trial.speedup or 0).change.labels)
    points.sort(key=lambda each: each.batch_size or 0)
    points += [
        CurvePoint(" ".join(each.change.labels), None, failure=each.trial.reason)
        for each in entries
        if each.is_out
    ]
    curve = BatchCurve(points, recommended, 0, ran[0].screening[0][0].result.memory_of)
    if learning.plain:
        stretch = learning.plain.stretch
        samples = stretch.compared_steps * (stretch.examined.diagnosis.per_step("samples") or 0)
        curve.equal_time_s = round(stretch.compared_steps * stretch.examined.rhythm.step_s, 2)
        curve.equal_samples = round(samples) or None
    return curve


def _rescale(point: CurvePoint, speedup: float, before: Throughput) -> None:
    if before.samples_per_s:
        point.samples_per_s = before.samples_per_s * speedup
        point.tokens_per_s = before.tokens_per_s and before.tokens_per_s * speedup


def _point(label: str, blocks: list[Measurement]) -> CurvePoint:
    work, seconds = total(each.work for each in blocks), sum(each.timed_s for each in blocks)
    return CurvePoint(
        label,
        round(work.samples / work.steps, 1) or None,
        work.samples / seconds or None,
        work.tokens / seconds or None,
        min(each.result.peak_bytes for each in blocks),
    )


def of_losses(plain: Training, label: str, run: Training) -> LossCurve | None:
    losses = training_losses(plain, run)
    if losses is None:
        return None
    parts = np.array_split(losses, min(len(losses), MOST_LOSS_POINTS))
    steps = np.cumsum([len(each) for each in parts])
    at_s, samples = steps * run.trained.step_s, steps * (run.trained.per_step("samples") or 1)
    means = [float(each.mean()) for each in parts]
    return LossCurve(
        label,
        at_s.round(4).tolist(),
        [m if math.isfinite(m) else None for m in means],
        samples.astype(int).tolist(),
    )
