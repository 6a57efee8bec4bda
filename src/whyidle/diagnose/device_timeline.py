"""One device's profiled steps, piece by piece, for the HTML report."""

import numpy as np

from whyidle.account import places
from whyidle.account.lines import line_track
from whyidle.account.result import Account
from whyidle.account.trace import step_marks
from whyidle.account.track import Track, nesting_depth
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.detail import DeviceTimeline, Lane, Operators
from whyidle.model.report import Place
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import HostEvents, HostKind, Timeline

# For the whole page.
MOST_PIECES = 30_000
MOST_LABELS = 1500
MOST_PLACES = 400
LONGEST_LABEL = 140


def timeline_of(
    name: str, stacks: Stacks, account: Account, usual: dict[Cause, list[Place]], devices: int
) -> DeviceTimeline:
    timeline, track, drawn = account.process.timeline, account.profile.track, DeviceTimeline(name)
    assert timeline is not None and track is not None
    from_ns, to_ns = account.profile.judged_ns
    if account.process.run is not None and len(timeline.lines):
        from_ns = min(from_ns, int(timeline.lines.start_ns[0]))  # The steps that have lines.
    _, ends_ns, causes = track.pieces(from_ns, to_ns)
    if account.on_gpu and len(causes) > 1 and causes[0] == Cause.UNEXPLAINED:
        from_ns = int(ends_ns[0])  # What was launched before the profiler began is not recorded.
    run = account.process.run
    marks_ns = np.append(run.steps.start_ns[:1], run.steps.end_ns) if run else step_marks(timeline)
    from_ns, to_ns = _whole_steps(marks_ns, from_ns, to_ns)
    host_track = account.profile.host_track
    tracks = {"CPU": track} if host_track is None else {"Host": host_track, "GPU": track}
    operators, most = _outermost(timeline, from_ns), MOST_PIECES // devices
    for ends_ns in (
        *(each.pieces(from_ns, to_ns)[1] for each in tracks.values()),
        operators.start_ns,
    ):
        if len(ends_ns) > most and ends_ns[most - 1] < to_ns:
            to_ns, drawn.is_cut = int(ends_ns[most - 1]), True
    from_ns, to_ns = _whole_steps(marks_ns, from_ns, to_ns)
    if run and from_ns in run.steps.end_ns[:-1]:  # The profiler's own start is no part of a step.
        from_ns = int(run.steps.start_ns[np.searchsorted(run.steps.end_ns, from_ns) + 1])
    # The window shows input that no hook timed as plain Python. Its lines come from the samples.
    if not usual.get(Cause.PYTHON) and Cause.INPUT not in track.totals_ns(from_ns, to_ns):
        usual = usual | {Cause.PYTHON: usual.get(Cause.INPUT, [])}
    labels: dict[int, int] = {}
    numbers: dict[tuple[int, int], int] = {}

    def place(cause: int, stack: int) -> int:
        # Of the loader's time, a rule knows the line better than the one that waited for it.
        is_usual = stack == ABSENT or (cause == Cause.INPUT and usual.get(Cause.INPUT))
        key = (cause, ABSENT) if is_usual else (ABSENT, stack)
        if key not in numbers and len(numbers) < MOST_PLACES // devices:
            found = usual.get(Cause(cause), []) if is_usual else places.heaviest(stacks, {stack: 1})
            numbers[key] = len(drawn.places) if found else ABSENT
            drawn.places += [found] * bool(found)
        return numbers.get(key, ABSENT)

    def label(name: int) -> int:
        has_room = name != ABSENT and len(labels) < MOST_LABELS // min(devices, 4)
        return labels.setdefault(name, len(labels)) if has_room else labels.get(name, ABSENT)

    def in_us(times_ns: Ints) -> list[float]:
        return list(((times_ns - from_ns) / 1e3).round(1).tolist())

    operators = operators.take(operators.start_ns < to_ns)
    named = list(map(label, operators.name.tolist()))
    drawn.operators = Operators(in_us(operators.start_ns), in_us(operators.end_ns), named)
    work = timeline.device.take(
        timeline.device.device == int(account.device.partition(":")[2] or 0)
    )
    for lane, each in tracks.items():
        if lane == "GPU":  # A piece for each kernel, while there is room.
            kernels = Track.of(work.start_ns, work.name)
            is_roomy = np.count_nonzero(work.start_ns < to_ns) < most
            each = Track(*each.align(kernels)[:2]) if is_roomy else each
        starts_ns, ends_ns, causes = each.pieces(from_ns, to_ns)
        middles_ns = starts_ns + (ends_ns - starts_ns) // 2
        on_gpu = np.isin(causes, WORKING) & (lane == "GPU")
        lines = zip(
            on_gpu.tolist(),
            causes.tolist(),
            line_track(timeline).at(middles_ns).tolist(),
            strict=True,
        )
        names = np.where(on_gpu, Track.of(work.start_ns, work.name).at(middles_ns), ABSENT)
        drawn.lanes.append(
            Lane(
                lane,
                in_us(np.append(starts_ns, to_ns)),
                causes.tolist(),
                list(map(label, names.tolist())),
                [ABSENT if busy else place(cause, stack) for busy, cause, stack in lines],
            )
        )
    drawn.labels = [timeline.names[each][:LONGEST_LABEL] for each in labels]
    inside = np.flatnonzero((marks_ns[1:] > from_ns) & (marks_ns[:-1] < to_ns))
    if len(inside):
        drawn.first_step = int(inside[0]) + 1
        drawn.step_edges_us = in_us(marks_ns[inside[0] : inside[-1] + 2].clip(from_ns, to_ns))
    return drawn


def _whole_steps(marks_ns: Ints, from_ns: int, to_ns: int) -> tuple[int, int]:
    """Narrow a period to the steps that lie wholly inside it, if any do."""
    inside = marks_ns[(marks_ns >= from_ns) & (marks_ns <= to_ns)]
    return (int(inside[0]), int(inside[-1])) if len(inside) > 1 else (from_ns, to_ns)


def _outermost(timeline: Timeline, from_ns: int) -> HostEvents:
    operators = timeline.host.take(timeline.host.kind == HostKind.OPERATOR)
    is_outermost = np.zeros(len(operators), dtype=bool)
    for thread in np.unique(operators.thread):
        own = operators.thread == thread
        is_outermost[own] = nesting_depth(operators.start_ns[own], operators.end_ns[own]) == 0
    return operators.take(is_outermost & (operators.end_ns > from_ns))
