"""Throughput, memory and loss by batch size, and the size at which returns diminish."""

import math

import numpy as np

from whyidle.model.tuning import BatchCurve, CurvePoint, LossCurve, Unit
from whyidle.tune import learning
from whyidle.tune.evaluation import Entry
from whyidle.tune.measurement import Measurement

NEAR_THE_BEST = 0.9
MOST_LOSS_POINTS = 60


def smallest_near_best(runs: list[Measurement], unit: Unit) -> Measurement:
    best_per_s = max(run.rate_per_s(unit) or 0 for run in runs)
    near = [run for run in runs if (run.rate_per_s(unit) or 0) >= NEAR_THE_BEST * best_per_s]
    return min(near, key=lambda run: run.per_step("samples") or 0)


def draw(plain: Measurement, plain_label: str, entries: list[Entry], unit: Unit) -> BatchCurve:
    runs = [(plain_label, plain)]
    runs += [(each.change.labels[0], each.screening) for each in entries if each.screening]
    seconds = min(learning.training_s(run) for _, run in runs)
    points = []
    for label, run in sorted(runs, key=lambda pair: pair[1].per_step("samples") or 0):
        losses, size = learning.losses_at(plain, run, seconds), run.per_step("samples")
        points.append(
            CurvePoint(
                label,
                size and round(size, 1),
                run.rate_per_s("samples"),
                run.rate_per_s("tokens"),
                run.facts.peak_bytes,
                None if losses is None else float(losses.mean()),
            )
        )
    points += [
        CurvePoint(each.change.labels[0], None, failure=each.trial.reason)
        for each in entries
        if each.screening is None
    ]
    chosen = smallest_near_best([run for _, run in runs], unit)
    recommended = next(label for label, run in runs if run is chosen)
    return BatchCurve(points, recommended, round(seconds, 2), "gpu" if plain.on_gpu else "process")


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
