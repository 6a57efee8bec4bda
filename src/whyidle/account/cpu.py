"""With no GPU the CPU is the device: it computes while in an operator, past the fixed cost."""

import numpy as np

from whyidle.account.host import RUNTIME_KINDS, between_calls, is_blocking, thread_track
from whyidle.account.track import Track, nesting_depth
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints, Mask
from whyidle.model.timeline import MAIN_THREAD, HostEvents, HostKind, Timeline

# Most stretches between two operator boundaries do no arithmetic, so their median gauges this
# machine's cost of dispatch. An operator that does almost no arithmetic takes a few times that.
FIXED_COST_IN_MEDIANS = 8
FIXED_COST_RANGE_NS = (4_000, 16_000)
# Arithmetic on so few numbers takes a microsecond or two. With cold caches, the library around it
# may take far longer, and a larger batch would get that time for free.
TINY_INPUT_ELEMENTS = 8192
TINY_FIXED_COST_NS = 100_000
SHORTEST_PREEMPTION_NS = 500_000
MOST_PREEMPTED = 0.2
OPERATION_COST_NS = 8_000  # Of a graph runtime, which has no Python between operations.


def cpu_track(timeline: Timeline, known: Track) -> Track:
    host = timeline.host
    operators = host.take((host.thread == MAIN_THREAD) & (host.kind == HostKind.OPERATOR))
    track = between_calls(timeline, thread_track(timeline, MAIN_THREAD, is_blocking(timeline)))
    edges_ns = np.unique(np.concatenate((operators.start_ns, operators.end_ns)))
    inside = Track.covering(operators.start_ns, operators.end_ns).at(edges_ns[:-1]) == 1
    starts_ns, ends_ns = edges_ns[:-1][inside], edges_ns[1:][inside]
    if len(starts_ns):
        median_ns = np.median(ends_ns - starts_ns)
        fixed_ns = int(np.clip(FIXED_COST_IN_MEDIANS * median_ns, *FIXED_COST_RANGE_NS))
        tiny = _in_tiny_operator(timeline, operators).at(starts_ns) == 1
        working_ns = starts_ns + np.where(tiny, TINY_FIXED_COST_NS, fixed_ns)
        if timeline.shapes:
            preempted = _were_preempted(operators, starts_ns, ends_ns, working_ns)
            working_ns = np.where(preempted, ends_ns, working_ns)
        track = track.paint(working_ns, ends_ns, Cause.COMPUTE, (Cause.DISPATCH,))
    collectives = host.take(host.kind == HostKind.COLLECTIVE)
    track = track.paint(
        collectives.start_ns, collectives.end_ns, Cause.COMMUNICATION, (Cause.PYTHON,)
    )
    return known.filled_from(track)


def _were_preempted(
    operators: HostEvents, starts_ns: Ints, ends_ns: Ints, working_ns: Ints
) -> Mask:
    """The long stretches that are short nearly every other time that the same two operators meet.

    Another process had the core there. As arithmetic, that would make a busy machine look healthy.
    """
    kinds = 2 * (operators.name * (operators.shape.max() + 2) + operators.shape + 1)
    times_ns = np.concatenate((operators.start_ns, operators.end_ns))
    order = np.argsort(times_ns, kind="stable")
    edges = np.unique(np.concatenate((kinds, kinds + 1)), return_inverse=True)[1][order]
    first, last = (edges[np.searchsorted(times_ns[order], ns)] for ns in (starts_ns, ends_ns))
    group = np.unique(first * len(edges) + last, return_inverse=True)[1]
    is_long: Mask = ends_ns > working_ns + SHORTEST_PREEMPTION_NS
    is_rare = np.bincount(group, is_long) <= MOST_PREEMPTED * np.bincount(group)
    return is_long & is_rare[group]


def runtime_track(timeline: Timeline, known: Track, cpu: int | None) -> Track:
    """For a graph runtime: of one CPU device, of all (ABSENT), or of the host alone (None).

    Its operations run beside the host, so they count whatever the host is doing.
    """
    host, track = timeline.host, Track.constant(Cause.PYTHON)
    for kinds, cause in (
        ((HostKind.OPERATOR, HostKind.SYNC, *RUNTIME_KINDS), Cause.DISPATCH),
        ((HostKind.INPUT,), Cause.INPUT),
        ((HostKind.COMPILE,), Cause.COMPILE),
    ):
        rows = np.isin(host.kind, kinds)
        track = track.paint(host.start_ns[rows], host.end_ns[rows], cause)
    track = known.filled_from(track)
    if cpu is None:
        return track
    own = host.take(host.thread != MAIN_THREAD if cpu == ABSENT else host.thread == cpu + 1)
    # While a step waits for its batch, what computes is the pipeline or some trifle.
    others = tuple(set(Cause) - {Cause.INPUT, Cause.EVALUATION, Cause.CHECKPOINT})
    return track.paint(own.start_ns + OPERATION_COST_NS, own.end_ns, Cause.COMPUTE, others)


def _in_tiny_operator(timeline: Timeline, operators: HostEvents) -> Track:
    """By the innermost one: an operator with small inputs may fill a large result through it."""
    elements = np.array([*timeline.input_elements, 0], dtype=np.int64)[operators.shape]
    is_tiny = (elements > 0) & (elements <= TINY_INPUT_ELEMENTS)
    depths, track = nesting_depth(operators.start_ns, operators.end_ns), Track.constant(0)
    for depth in np.unique(depths):
        for value in (0, 1):
            level = operators.take((depths == depth) & (is_tiny == value))
            track = track.paint(level.start_ns, level.end_ns, value)
    return track
