"""Joins causes and operators to the lines that were running."""

import numpy as np

from whyidle.account.host import is_blocking
from whyidle.account.result import LineWeights
from whyidle.account.track import Track, nesting_depth, sum_by
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.timeline import MAIN_THREAD, HostEvents, HostKind, Timeline


def line_track(timeline: Timeline) -> Track:
    return Track.of(timeline.lines.start_ns, timeline.lines.stack)


def _stacks_of(timeline: Timeline, events: HostEvents) -> Ints:
    # The two clocks agree to a microsecond or so, and the middle of a call is safest.
    return line_track(timeline).at(events.start_ns + (events.end_ns - events.start_ns) // 2)


def outermost_operators(
    timeline: Timeline, from_ns: int, to_ns: int
) -> tuple[HostEvents, list[int]]:
    """The main thread's, outside the loader and the backward pass, and each one's stack."""
    host = timeline.host
    kinds = (HostKind.OPERATOR, HostKind.INPUT, HostKind.COMPILE)
    events = host.take((host.thread == MAIN_THREAD) & np.isin(host.kind, kinds))
    forward = np.array([not name.startswith("autograd::") for name in timeline.names], dtype=bool)
    events = events.take(
        (nesting_depth(events.start_ns, events.end_ns) == 0)
        & (events.kind == HostKind.OPERATOR)
        & forward[events.name]
        & (events.start_ns >= from_ns)
        & (events.start_ns < to_ns)
    )
    return events, _stacks_of(timeline, events).tolist()


def autograd_nodes(timeline: Timeline, from_ns: int, to_ns: int) -> HostEvents:
    host = timeline.host
    is_node = np.array([name.startswith("autograd::") for name in timeline.names], dtype=bool)
    return host.take(is_node[host.name] & (host.start_ns >= from_ns) & (host.start_ns < to_ns))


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


def sync_lines(timeline: Timeline, track: Track, from_ns: int, to_ns: int) -> LineWeights:
    """The idle time comes after the wait, on other lines, but the wait is what to change."""
    host = timeline.host
    waits = host.take(is_blocking(timeline) & (host.start_ns >= from_ns) & (host.end_ns < to_ns))
    if not len(waits):
        return {}
    next_ns = np.append(waits.start_ns[1:], to_ns)
    lost_ns = track.holds(Cause.SYNC).between(waits.start_ns, next_ns)
    return dict(sum_by(_stacks_of(timeline, waits), lost_ns))


def copy_lines(timeline: Timeline, pageable_launches: Ints, lengths_ns: Ints) -> LineWeights:
    return dict(sum_by(_stacks_of(timeline, timeline.host.take(pageable_launches)), lengths_ns))
