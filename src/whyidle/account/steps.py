"""Sorts a live run's steps into warm-up, steady and stalled, and times them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Floats, Ints, Mask
from whyidle.model.recording import Phase, Run, Spans, Steps
from whyidle.model.report import Throughput

WARM_UP_STEPS = 3
LONGEST_WARM_UP_STEPS = 10
# Fewer compiles than this are the model meeting its few shapes: late warm-up, not a fault.
FEWEST_RECOMPILES = 3
FEWEST_CLEAN_STEPS = 5
STEPS_AVERAGED = 48
NOTICEABLE_DELAY_S = 1.0
STALL_MARGIN_NS = 2_000_000
SPAN_CAUSES = (Cause.CHECKPOINT, Cause.EVALUATION, Cause.COMPILE, Cause.ALLOCATOR, Cause.LOGGING)


@dataclass
class StepTimes:
    total_ns: Ints  # On a GPU, by its clock. The other times are the host's.
    hooked_ns: dict[Cause, Ints]
    own_ns: Ints  # What no hook timed.
    warm_up: Mask
    steady: Mask
    stalled: Mask  # Steady, but with far more time of its own than most.


def step_at(steps: Steps, times_ns: Ints) -> Ints:
    """Which step each time falls in, or ABSENT."""
    index = np.minimum(np.searchsorted(steps.end_ns, times_ns), len(steps) - 1)
    inside = (steps.start_ns[index] <= times_ns) & (times_ns <= steps.end_ns[index])
    return np.where(inside, index, ABSENT)


def in_steps(steps: Steps, chosen: Mask, times_ns: Ints) -> Mask:
    return np.append(chosen, False)[step_at(steps, times_ns)]


def per_step_ns(steps: Steps, spans: Spans) -> Ints:
    totals = np.zeros(len(steps) + 1, dtype=np.int64)
    np.add.at(totals, step_at(steps, spans.end_ns), spans.own_ns)
    return totals[:-1]


def step_times(run: Run) -> StepTimes:
    steps = run.steps
    total_ns = steps.end_ns - steps.start_ns
    hooked_ns = {Cause.INPUT: steps.input_ns, Cause.GC: steps.gc_ns}
    for cause in SPAN_CAUSES:
        hooked_ns[cause] = per_step_ns(steps, run.spans.take(run.spans.cause == cause))
    own_ns = np.maximum(total_ns - sum(hooked_ns.values()), 0)

    timed = steps.phase != Phase.PARTIAL
    first = max(min(WARM_UP_STEPS, int(timed.sum()) // 2), 1)
    usual_ns = np.median(own_ns[timed][first:]) if timed[first:].any() else 0
    while first < min(LONGEST_WARM_UP_STEPS, len(steps) // 2) and own_ns[first] > 2 * usual_ns:
        first += 1
    warm_up = np.arange(len(steps)) < first
    compiles = (hooked_ns[Cause.COMPILE] > 0) & ~warm_up
    if compiles.sum() < FEWEST_RECOMPILES:
        warm_up |= compiles

    steady = (steps.phase == Phase.PLAIN) & ~warm_up
    if steady.sum() < FEWEST_CLEAN_STEPS:
        # Never the first step after the window, which may hold the export.
        steady[1:] |= (steps.phase[1:] == Phase.RECOVERING) & (steps.phase[:-1] == Phase.RECOVERING)
        steady &= ~warm_up
    usual_ns = np.median(own_ns[steady]) if steady.any() else 0
    stalled = steady & (own_ns > 2 * usual_ns + STALL_MARGIN_NS)
    return StepTimes(_by_device_clock(run, total_ns), hooked_ns, own_ns, warm_up, steady, stalled)


def _by_device_clock(run: Run, host_ns: Ints) -> Ints:
    """A host that runs ahead of its GPU ends each step long before the work is done."""
    ends = run.device_ends
    ends = ends and ends.take(np.isin(ends.host_end_ns, run.steps.end_ns))
    if ends is None or len(ends) < 2:
        return host_ns
    marked = np.searchsorted(run.steps.end_ns, ends.host_end_ns)
    # Between two marks, the steps share the device's time as they do the host's.
    ratios = np.diff(ends.device_end_ns) / np.maximum(np.diff(np.cumsum(host_ns)[marked]), 1)
    between = np.searchsorted(marked, np.arange(len(host_ns)))
    return np.asarray(host_ns * np.concatenate(([1], ratios, [1]))[between], dtype=np.int64)


def _filled_in(counts: Ints, counted: Mask) -> Floats:
    """A step that was only timed gets the mean of the last ones that were counted."""
    known = np.maximum(counts[counted], 0)
    sums, latest = np.append(0, np.cumsum(known)), np.maximum(np.cumsum(counted), len(known) > 0)
    earliest = np.maximum(latest - STEPS_AVERAGED, 0)
    means = (sums[latest] - sums[earliest]) / np.maximum(latest - earliest, 1)
    return np.where(counted, np.maximum(counts, 0), means)


def throughput(steps: Steps, times: StepTimes, launched_ns: int) -> Throughput:
    result = Throughput(steps=len(steps), startup_s=(int(steps.end_ns[0]) - launched_ns) / 1e9)
    seconds = int(times.total_ns[times.steady].sum()) / 1e9
    if seconds > 0:

        def rate(counts: Ints) -> float | None:
            # A batch whose tokens could not be read had some all the same.
            known = (steps.counted == 1) & ~((counts == ABSENT) & (steps.samples > 0))
            if len(steps) > 1 and steps.samples[0] > steps.samples[1] > 0:
                known[0] = False  # It holds batches from before training, which stand for no other.
            return float(_filled_in(counts, known)[times.steady].sum()) / seconds or None

        result.steady_steps = int(times.steady.sum())
        result.step_ms = 1e3 * seconds / result.steady_steps
        result.samples_per_s, result.tokens_per_s = rate(steps.samples), rate(steps.tokens)
        result.warmup_s = int(times.total_ns[1:][times.warm_up[1:]].sum()) / 1e9
    return result


def window_notes(steps: Steps, times: StepTimes) -> Iterator[str]:
    """On how far our own profiler slowed the job."""
    earlier = np.cumsum(steps.phase == Phase.TRACED) == 0
    before, after = times.own_ns[times.steady & earlier], times.own_ns[times.steady & ~earlier]
    if min(len(before), len(after)) >= FEWEST_CLEAN_STEPS:
        slowdown = float(np.median(after) / max(np.median(before), 1)) - 1
        if slowdown > 0.1 and np.quantile(after, 0.05) > before.max():
            yield (
                f"Steps stayed {slowdown:.0%} slower after the profiler window than before it. "
                "--light times the job without one."
            )
    disturbed = np.isin(steps.phase, (Phase.TRACED, Phase.PROFILED, Phase.RECOVERING))
    delay_s = float((times.own_ns[disturbed] - times.own_ns[times.steady].mean()).sum()) / 1e9
    if delay_s >= NOTICEABLE_DELAY_S:
        yield (
            f"The profiler window delayed the job by {delay_s:.1f} s, which its own log will show. "
            "These figures leave that out."
        )
