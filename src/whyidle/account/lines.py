"""Joins causes and operators to the lines that were running."""

import numpy as np

from whyidle.account.host import is_blocking
from whyidle.account.result import LineWeights, Operators
from whyidle.account.track import Track, nesting_depth, sum_by
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints, Mask
from whyidle.model.timeline import MAIN_THREAD, HostEvents, HostKind, Timeline


def line_track(timeline: Timeline) -> Track:
    return Track.of(timeline.lines.start_ns, timeline.lines.stack)


def _stacks_of(timeline: Timeline, events: HostEvents) -> Ints:
    # The two clocks agree to a microsecond or so, and the middle of a call is safest.
    return line_track(timeline).at(events.start_ns + (events.end_ns - events.start_ns) // 2)


def operators_in(
    timeline: Timeline, from_ns: int, to_ns: int, steps: int | None, timed: Track | None = None
) -> Operators:
    """The main thread's outermost ones, outside the loader, the backward pass and what is timed."""
    host = timeline.host
    is_node = np.array([name.startswith("autograd::") for name in timeline.names], dtype=bool)
    inside = (host.start_ns >= from_ns) & (host.start_ns < to_ns)
    kinds = (HostKind.OPERATOR, HostKind.INPUT, HostKind.COMPILE)
    rows = np.flatnonzero((host.thread == MAIN_THREAD) & np.isin(host.kind, kinds))
    rows = rows[nesting_depth(host.start_ns[rows], host.end_ns[rows]) == 0]
    rows = rows[(inside & (host.kind == HostKind.OPERATOR) & ~is_node[host.name])[rows]]
    events = host.take(rows[timed.at(host.start_ns[rows]) == ABSENT] if timed else rows)
    # A compiled region has no number of its own, and would leave its backward pass to another.
    numbered = host.take((host.thread == MAIN_THREAD) & (host.sequence != ABSENT))
    first = np.searchsorted(numbered.start_ns, events.start_ns)
    holds_one = np.append(numbered.start_ns, events.end_ns.max(initial=0))[first] < events.end_ns
    inherits = holds_one & (events.sequence == ABSENT)
    events.sequence[inherits] = numbered.sequence[first[inherits]]
    backward = host.take(is_node[host.name] & inside)
    return Operators(events, _stacks_of(timeline, events).tolist(), backward, steps)


def time_by_line(
    timeline: Timeline, track: Track, from_ns: int, to_ns: int
) -> dict[Cause, LineWeights]:
    edges, causes, stacks = track.align(line_track(timeline))
    starts, ends, piece = Track(edges, np.arange(len(edges))).pieces(from_ns, to_ns)
    causes, stacks, lengths = causes[piece], stacks[piece], ends - starts
    result: dict[Cause, LineWeights] = {}
    for cause in np.unique(causes).tolist():
        rows = (causes == cause) & (stacks != ABSENT)
        result[Cause(cause)] = dict(sum_by(stacks[rows], lengths[rows]))
    return result


def lost_after_waits(
    timeline: Timeline, track: Track, from_ns: int, to_ns: int
) -> tuple[Ints, Ints]:
    """The host events that waited for the device, and the idle time that followed each."""
    host = timeline.host
    rows = np.flatnonzero(
        is_blocking(timeline) & (host.start_ns >= from_ns) & (host.end_ns < to_ns)
    )
    next_ns = np.append(host.start_ns[rows], to_ns)[1:]
    return rows, track.holds(Cause.SYNC).between(host.start_ns[rows], next_ns)


def sync_lines(timeline: Timeline, track: Track, from_ns: int, to_ns: int) -> LineWeights:
    """The idle time comes after the wait, on other lines, but the wait is what to change."""
    rows, lost_ns = lost_after_waits(timeline, track, from_ns, to_ns)
    return dict(sum_by(_stacks_of(timeline, timeline.host.take(rows)), lost_ns))


def reads_by_line(timeline: Timeline, from_ns: int, to_ns: int) -> LineWeights:
    """Count the single values that each line read from a GPU."""
    host = timeline.host
    is_read = np.array([each == "aten::_local_scalar_dense" for each in timeline.names])[host.name]
    reads = host.take(is_read & (host.start_ns >= from_ns) & (host.end_ns <= to_ns))
    waits_ns = np.sort(host.start_ns[is_blocking(timeline)])
    first, last = (np.searchsorted(waits_ns, each) for each in (reads.start_ns, reads.end_ns))
    stacks = _stacks_of(timeline, reads.take(last > first))
    return dict(sum_by(stacks, np.ones(len(stacks), np.int64)))


def launching_lines(timeline: Timeline, chosen: Mask) -> LineWeights:
    """The device time of these events, by the line that launched them in a forward pass."""
    work = timeline.device.take(chosen & (timeline.device.launch != ABSENT))
    work = work.take(timeline.host.thread[work.launch] == MAIN_THREAD)
    stacks = _stacks_of(timeline, timeline.host.take(work.launch))
    return dict(sum_by(stacks, work.end_ns - work.start_ns))
