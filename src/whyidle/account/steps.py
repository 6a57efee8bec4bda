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
FEWEST_IRREGULAR_CALLS = 16
STALL_MARGIN_NS = 2_000_000
SPAN_CAUSES = (
    Cause.CHECKPOINT,
    Cause.EVALUATION,
    Cause.COMPILE,
    Cause.ALLOCATOR,
    Cause.LOGGING,
    Cause.ROLLOUT,
)


@dataclass
class StepTimes:
    total_ns: Ints  # On a GPU, by its clock. The other times are the host's.
    hooked_ns: dict[Cause, Ints]
    own_ns: Ints  # What no hook timed.
    inside: Mask  # The phase that is judged.
    warm_up: Mask
    steady: Mask
    stalled: Mask  # Steady, but with far more time of its own than most.

    @property
    def paused_ns(self) -> Ints:
        timed = self.hooked_ns
        return timed[Cause.EVALUATION] + timed[Cause.CHECKPOINT] + timed[Cause.ROLLOUT]

    @property
    def unpaused_ns(self) -> Ints:
        return self.total_ns - self.paused_ns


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

    begin, end = run.judged or (0, len(steps))
    numbers = np.arange(len(steps))
    inside = (numbers >= begin) & (numbers < end)
    timed = inside & (steps.phase != Phase.PARTIAL)
    first = max(min(WARM_UP_STEPS, int(timed.sum()) // 2), 1)
    usual_ns = np.median(own_ns[timed][first:]) if timed.sum() > first else 0
    most = min(LONGEST_WARM_UP_STEPS, (end - begin) // 2)
    while first < most and own_ns[begin + first] > 2 * usual_ns:
        first += 1
    warm_up = inside & (numbers < begin + first)
    compiles = (hooked_ns[Cause.COMPILE] > 0) & inside & ~warm_up
    if compiles.sum() < FEWEST_RECOMPILES:
        warm_up |= compiles

    # The first turn of collecting experience came before the first step, and its updates go too.
    collects = np.flatnonzero(inside & (hooked_ns[Cause.ROLLOUT] > 0))
    counted = inside & ~warm_up & (numbers >= (collects[0] if len(collects) else 0))
    steady = (steps.phase == Phase.PLAIN) & counted
    if steady.sum() < FEWEST_CLEAN_STEPS:
        # Never the first step after the window, which may hold the export.
        steady[1:] |= (steps.phase[1:] == Phase.RECOVERING) & (steps.phase[:-1] == Phase.RECOVERING)
        steady &= counted
    usual_ns = np.median(own_ns[steady]) if steady.any() else 0
    stalled = steady & (own_ns > 2 * usual_ns + STALL_MARGIN_NS)
    return StepTimes(
        _by_device_clock(run, total_ns), hooked_ns, own_ns, inside, warm_up, steady, stalled
    )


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


def filled_in(counts: Ints, counted: Mask) -> Floats:
    """A step that was only timed gets the mean of the last ones that were counted."""
    known = np.maximum(counts[counted], 0)
    sums, latest = np.append(0, np.cumsum(known)), np.maximum(np.cumsum(counted), len(known) > 0)
    earliest = np.maximum(latest - STEPS_AVERAGED, 0)
    means = (sums[latest] - sums[earliest]) / np.maximum(latest - earliest, 1)
    return np.where(counted, np.maximum(counts, 0), means)


def throughput(run: Run, times: StepTimes, launched_ns: int) -> Throughput:
    steps, settings = run.steps, run.settings
    begin, end = run.judged or (0, len(steps))
    result = Throughput(steps=end - begin, startup_s=(int(steps.end_ns[0]) - launched_ns) / 1e9)
    result.step = "token" if settings.generates else "call" if settings.inference else "update"
    seconds = int(times.total_ns[times.steady].sum()) / 1e9
    if seconds > 0:

        def rate(counts: Ints) -> float | None:
            # A batch whose tokens could not be read had some all the same.
            known = (steps.counted == 1) & ~((counts == ABSENT) & (steps.samples > 0))
            if len(steps) > 1 and steps.samples[0] > steps.samples[1] > 0:
                known[0] = False  # It holds batches from before training, which stand for no other.
            known[:begin] = known[end:] = False
            return float(filled_in(counts, known)[times.steady].sum()) / seconds or None

        result.steady_steps = int(times.steady.sum())
        result.step_ms = 1e3 * seconds / result.steady_steps
        result.samples_per_s, result.tokens_per_s = rate(steps.samples), rate(steps.tokens)
        result.warmup_s = int(times.total_ns[1:][times.warm_up[1:]].sum()) / 1e9
        _add_counts(result, run, times, seconds)
    return result


def _add_counts(result: Throughput, run: Run, times: StepTimes, seconds: float) -> None:
    counted = run.steps.take(times.steady & (run.steps.counted == 1))
    batches, sized = np.maximum(counted.backward_passes, 1), counted.samples > 0
    if sized.any():
        sizes = counted.samples[sized] / batches[sized]
        # Several backward passes may share one batch.
        loaded = [each.batch_size for each in run.loaders if each.batch_size]
        if np.median(counted.samples[sized]) in loaded or (np.median(sizes) % 1 and not loaded):
            sizes, batches = counted.samples[sized].astype(float), np.ones(1, int)
        result.batch_size, result.batches_per_step = _usual(sizes), _usual(batches)
        result.sample = "sequence" if run.settings.generates else "example"
    turns = run.rollouts and run.rollouts.take(
        in_steps(run.steps, times.steady, run.rollouts.end_ns)
    )
    # A policy that often acts at random is not called for every step of its environment.
    if turns and (turns.calls.mean() >= FEWEST_IRREGULAR_CALLS or not np.ptp(turns.calls)):
        result.samples_per_s, result.sample = int(turns.frames.sum()) / seconds, "environment step"


def _usual(counts: Floats | Ints) -> float:
    """An epoch's short last batch does not change it."""
    median = float(np.median(counts))
    return median if (counts == median).mean() >= 0.75 else round(float(counts.mean()), 1)


def window_notes(steps: Steps, times: StepTimes, on_gpu: bool) -> Iterator[str]:
    """On how far our own profiler slowed the job."""
    earlier = np.cumsum(np.isin(steps.phase, (Phase.TRACED, Phase.PROFILED))) == 0
    each_ns = times.own_ns / np.maximum(filled_in(steps.backward_passes, steps.counted == 1), 1)
    before, after = each_ns[times.steady & earlier], each_ns[times.steady & ~earlier]
    # CUPTI that stays attached slows each launch at once, and no further as the run goes on.
    if on_gpu and min(len(before), len(after)) >= FEWEST_CLEAN_STEPS:
        at_once, slowdown = (
            np.median(after[:FEWEST_CLEAN_STEPS]),
            np.median(after) / max(np.median(before), 1) - 1,
        )
        is_level = np.median(after[-FEWEST_CLEAN_STEPS:]) < 1.1 * at_once
        if slowdown > 0.1 and is_level and np.quantile(after, 0.05) > before.max():
            yield (
                f"Steps stayed {slowdown:.0%} slower after profiling than before it. "
                "--light times the job without one."
            )
    disturbed = np.isin(steps.phase, (Phase.TRACED, Phase.PROFILED, Phase.RECOVERING))
    disturbed &= times.inside
    delay_s = float((times.own_ns[disturbed] - times.own_ns[times.steady].mean()).sum()) / 1e9
    if delay_s >= NOTICEABLE_DELAY_S:
        yield (
            f"Profiling delayed the job by {delay_s:.1f} s, which its own log will show. "
            "These figures leave that out."
        )
