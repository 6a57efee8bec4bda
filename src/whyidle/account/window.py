"""What a live run's profiler window shows: causes per step, and what each line does."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from whyidle.account.apportion import Amounts, added
from whyidle.account.gpu import device_marks
from whyidle.account.lines import operators_in, sync_lines, time_by_line
from whyidle.account.lockstep import rank_steps
from whyidle.account.profile import causes_in, profile_of
from whyidle.account.result import LineWeights, Profile
from whyidle.account.steps import StepTimes
from whyidle.account.track import Track
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.recording import Phase, Run, Steps
from whyidle.model.timeline import Timeline

# Enclosing spans first, so that the innermost has the last word.
_SPAN_ORDER = (
    "evaluation",
    "rollout",
    "input",
    "logging",
    "checkpoint",
    "compile",
    "allocator",
    "gc",
)
# A step that loses far more to these than the others do was disturbed, and is left out.
_ACCIDENTS = (Cause.DISPATCH, Cause.PYTHON, Cause.SYNC, Cause.QUEUED, Cause.ALLOCATOR)


@dataclass(frozen=True)
class Window:
    profile: Profile
    steps: Steps  # Those that were profiled.
    device_ns: Counter[Cause]  # The device's time in one of them.
    host_ns: Counter[Cause]  # The training thread's, in the same step.
    traced_ns: dict[Cause, LineWeights] = field(default_factory=dict)  # In a traced step.
    sync_lines: LineWeights = field(default_factory=dict)


def _hook_track(run: Run) -> Track:
    track = Track.constant(ABSENT)
    for cause in (Cause[name.upper()] for name in _SPAN_ORDER):
        spans = run.spans.take(run.spans.cause == cause)
        # A wait for the validation loader is part of the evaluation.
        over = tuple({ABSENT, *Cause} - {Cause.EVALUATION}) if cause == Cause.INPUT else ()
        track = track.paint(spans.start_ns, spans.end_ns, cause, over)
    return track


def _mean_causes(track: Track, starts_ns: Ints, ends_ns: Ints) -> Counter[Cause]:
    steps = zip(starts_ns.tolist(), ends_ns.tolist(), strict=True)
    totals: Amounts = added(*(causes_in(track, *step) for step in steps))
    return Counter({cause: int(ns) // len(starts_ns) for cause, ns in totals.items()})


def read_window(run: Run, times: StepTimes, timeline: Timeline, device: str) -> Window | None:
    profiled = run.steps.phase == Phase.PROFILED
    if not profiled.any() and device.startswith("cpu"):
        # Tracing mostly slows Python, whose time the stack samples bound anyway.
        profiled = run.steps.phase == Phase.TRACED
    if not profiled.any():
        return None
    known, steps = _hook_track(run), run.steps
    period_ns = int(steps.start_ns[profiled][0]), int(steps.end_ns[profiled][-1])
    profile = profile_of(timeline, device, known, period_ns)
    numbers, track, work = np.flatnonzero(profiled), profile.track, profile.work
    starts_ns, ends_ns = steps.start_ns[numbers], steps.end_ns[numbers]
    assert track is not None
    # A graph runtime's steps are only known together, from one drained device to the next.
    if not timeline.graph_runtime:
        own_ns, working_ns = times.own_ns[numbers], 0.0
        if work is not None:
            starts_ns, ends_ns = (device_marks(timeline, work, ns) for ns in (starts_ns, ends_ns))
            # A step with much work for the GPU, or a long wait for it, is no accident.
            own_ns = track.holds(*_ACCIDENTS).between(starts_ns, ends_ns)
            working_ns = float(np.median(track.holds(*WORKING).between(starts_ns, ends_ns)))
        usual = own_ns <= 2 * np.median(own_ns) + working_ns
        numbers, starts_ns, ends_ns = numbers[usual], starts_ns[usual], ends_ns[usual]
        if work is not None:
            work = work.take((work.start_ns >= starts_ns[0]) & (work.end_ns <= ends_ns[-1]))
        events = timeline.host if work is None else work
        by_number = rank_steps(events, track, numbers, starts_ns, ends_ns)
        profile = replace(profile, work=work, rank_steps=by_number)
    steps = steps.take(numbers)
    judged_ns, count = (int(starts_ns[0]), int(ends_ns[-1])), int(numbers[-1] - numbers[0]) + 1
    window = Window(
        replace(profile, judged_ns=judged_ns, steps=count),
        steps,
        _mean_causes(track, starts_ns, ends_ns),
        _mean_causes(profile.host_track or track, steps.start_ns, steps.end_ns),
    )
    traced = run.steps.take(run.steps.phase == Phase.TRACED)
    has_lines = len(traced) and len(timeline.lines)
    return _with_lines(window, traced, timeline, track, known) if has_lines else window


def _with_lines(
    window: Window, steps: Steps, timeline: Timeline, track: Track, known: Track
) -> Window:
    period_ns = int(steps.start_ns[0]), int(steps.end_ns[-1])
    by_line = time_by_line(timeline, window.profile.host_track or track, *period_ns)
    samples, tokens, positions, passes = (
        int(np.maximum(counts, 0).sum()) or None
        for counts in (steps.samples, steps.tokens, steps.positions, steps.backward_passes)
    )
    operators = operators_in(timeline, *period_ns, len(steps), known)
    operators = replace(operators, samples=samples, tokens=tokens, positions=positions)
    return replace(
        window,
        profile=replace(window.profile, operators=replace(operators, backward_passes=passes)),
        traced_ns={c: {s: ns / len(steps) for s, ns in own.items()} for c, own in by_line.items()},
        sync_lines=sync_lines(timeline, track, *period_ns),
    )
