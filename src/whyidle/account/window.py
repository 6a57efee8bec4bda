"""What a live run's profiler window shows: causes per step, and what each line does."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from whyidle.account.cpu import cpu_track
from whyidle.account.gpu import device_marks, gpu_track
from whyidle.account.lines import autograd_nodes, outermost_operators, sync_lines, time_by_line
from whyidle.account.lockstep import meetings
from whyidle.account.result import Account, LineWeights, Operators
from whyidle.account.steps import StepTimes
from whyidle.account.trace import describe_gpu
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.recording import Phase, Run
from whyidle.model.timeline import Timeline

# Enclosing spans first, so that the innermost has the last word.
_SPAN_ORDER = (
    Cause.EVALUATION,
    Cause.INPUT,
    Cause.LOGGING,
    Cause.CHECKPOINT,
    Cause.COMPILE,
    Cause.ALLOCATOR,
    Cause.GC,
)


@dataclass
class Window:
    device_ns: Counter[Cause]  # The device's time in a profiled step.
    host_ns: Counter[Cause]  # The training thread's, in the same step.
    traced_ns: dict[Cause, LineWeights] = field(default_factory=dict)  # In a traced step.


def hook_track(run: Run) -> Track:
    track = Track.constant(ABSENT)
    for cause in _SPAN_ORDER:
        spans = run.spans.take(run.spans.cause == cause)
        track = track.paint(spans.start_ns, spans.end_ns, cause)
    return track


def _mean_totals(track: Track, starts_ns: Ints, ends_ns: Ints) -> Counter[Cause]:
    totals: Counter[Cause] = Counter()
    for start_ns, end_ns in zip(starts_ns.tolist(), ends_ns.tolist(), strict=True):
        for cause, ns in track.totals_ns(start_ns, end_ns).items():
            totals[Cause(cause)] += ns // len(starts_ns)
    return totals


def read_window(account: Account, run: Run, times: StepTimes, timeline: Timeline) -> Window | None:
    """Also gives the account its activity, its operators and the lines of its syncs."""
    profiled = run.steps.phase == Phase.PROFILED
    if not profiled.any() and not account.on_gpu:
        # Tracing mostly slows Python, whose time the stack samples bound anyway.
        profiled = run.steps.phase == Phase.TRACED
    if not profiled.any():
        return None
    numbers = np.flatnonzero(profiled & (times.own_ns <= 2 * np.median(times.own_ns[profiled])))
    steps = run.steps.take(numbers)
    starts_ns, ends_ns, known = steps.start_ns, steps.end_ns, hook_track(run)
    if account.on_gpu:
        index = int(account.device.partition(":")[2])
        if not (timeline.device.device == index).any():
            account.notes.append(
                "The window recorded no GPU work. Another profiler may hold CUPTI, or the driver "
                "may refuse profiling."
            )
            return None
        work = describe_gpu(account, timeline, index)
        track = gpu_track(account, timeline, work, known)
        host = account.host_track or known
        starts_ns, ends_ns = (device_marks(timeline, work, ns) for ns in (starts_ns, ends_ns))
        account.work = work.take((work.start_ns >= starts_ns[0]) & (work.end_ns <= ends_ns[-1]))
    else:
        track = host = cpu_track(timeline, known)
        account.activity_span_ns = int(ends_ns[-1] - starts_ns[0])
        account.activity_ns = track.totals_ns(int(starts_ns[0]), int(ends_ns[-1])).get(
            Cause.COMPUTE
        )
    account.track, account.judged_ns = track, (int(starts_ns[0]), int(ends_ns[-1]))
    account.window_steps = int(numbers[-1] - numbers[0]) + 1
    events = timeline.host if account.work is None else account.work
    account.meetings = meetings(events, track, numbers, starts_ns, ends_ns)
    window = Window(
        _mean_totals(track, starts_ns, ends_ns), _mean_totals(host, steps.start_ns, steps.end_ns)
    )
    _read_traced_steps(account, window, run, timeline, host)
    return window


def _read_traced_steps(
    account: Account, window: Window, run: Run, timeline: Timeline, host: Track
) -> None:
    steps = run.steps.take(run.steps.phase == Phase.TRACED)
    if not len(steps) or not len(timeline.lines) or account.track is None:
        return
    from_ns, to_ns = int(steps.start_ns[0]), int(steps.end_ns[-1])
    window.traced_ns = {
        cause: {stack: ns / len(steps) for stack, ns in lines.items()}
        for cause, lines in time_by_line(timeline, host, from_ns, to_ns).items()
    }
    account.lines[Cause.SYNC] = sync_lines(timeline, account.track, from_ns, to_ns)
    events, stacks = outermost_operators(timeline, from_ns, to_ns)
    in_training = np.flatnonzero(hook_track(run).at(events.start_ns) == ABSENT)

    def total(counts: Ints) -> int | None:
        return int(np.maximum(counts, 0).sum()) or None

    account.operators = Operators(
        events.take(in_training),
        [stacks[row] for row in in_training.tolist()],
        autograd_nodes(timeline, from_ns, to_ns),
        len(steps),
        total(steps.samples),
        total(steps.tokens),
        total(steps.positions),
        total(steps.backward_passes),
    )
