"""Chooses the steps that every arm of a comparison is timed over."""

import math

import msgspec
import numpy as np

from whyidle.model.cause import Cause
from whyidle.model.plan import TimedSteps
from whyidle.tune.measurement import Measurement

WARM_UP_STEPS = 5
SLOW_WARM_UP_STEPS = 3
SLOW_STEP_S = 0.3
TIMED_S = 1.5
# Start-up is paid on every run, so beside a long one more steps are nearly free.
TIMED_SHARE_OF_START = 0.2
# Workers deliver in turn, so whole turns of two, four or eight are timed.
STEP_MULTIPLE = 8
LONGEST_SHORT_EPOCH_S = 4.0
PERIODS = 4
FEWEST_ELASTIC_STEPS = 6


def for_diagnosis(left_s: float) -> TimedSteps:
    return TimedSteps(
        SLOW_WARM_UP_STEPS, 27, most_s=left_s / 5, least_s=3, check_data=True, diagnose=True
    )


def plan_steps(diagnosis: Measurement, step_s: float) -> TimedSteps:
    steps = diagnosis.run.steps
    warm_up = SLOW_WARM_UP_STEPS if step_s > SLOW_STEP_S or len(steps) < 24 else WARM_UP_STEPS
    wanted = max(TIMED_S, TIMED_SHARE_OF_START * diagnosis.one_off_s) / step_s
    wanted = max(wanted, min(PERIODS * _period_steps(diagnosis), len(steps)))
    multiple = STEP_MULTIPLE if step_s < 1 else STEP_MULTIPLE // 2
    if diagnosis.loader and diagnosis.loader.epoch_batches:
        epoch = round(diagnosis.loader.epoch_batches / max(np.median(steps.backward_passes), 1))
        if epoch and epoch * step_s <= LONGEST_SHORT_EPOCH_S:
            multiple = epoch
    count = multiple * math.ceil(wanted / multiple)
    if not diagnosis.facts.stopped:
        available = len(steps) - warm_up - 1
        count = min(count, available // multiple * multiple or available)
    return TimedSteps(warm_up, count, most_s=3 * count * step_s + 2)


def elastic(timed_steps: TimedSteps, plain: Measurement) -> TimedSteps:
    """For other batch sizes: as many samples and as long as the plain job, in however few steps."""
    return msgspec.structs.replace(
        timed_steps,
        least_steps=FEWEST_ELASTIC_STEPS if "samples" in plain.work else timed_steps.least_steps,
        least_samples=int(
            np.maximum(plain.run.steps.samples[plain.facts.warm_up_steps :], 0).sum()
        ),
        least_s=plain.timed_s,
    )


def checking(timed_steps: TimedSteps) -> TimedSteps:
    return msgspec.structs.replace(timed_steps, check_data=True)


def _period_steps(diagnosis: Measurement) -> float:
    """How often the pauses come that a fix could thin out."""
    spans = diagnosis.run.spans
    counts = [int((spans.cause == cause).sum()) for cause in (Cause.GC, Cause.ALLOCATOR)]
    return max((len(diagnosis.run.steps) / count for count in counts if count >= 3), default=0)
