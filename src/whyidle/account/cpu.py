"""With no GPU the CPU is the device: it computes while in an operator, past the fixed cost."""

import numpy as np

from whyidle.account.host import between_calls, thread_track
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.timeline import MAIN_THREAD, HostKind, Timeline

# Most stretches between two operator boundaries do no arithmetic, so their median gauges this
# machine's cost of dispatch. An operator that does almost no arithmetic takes a few times that.
FIXED_COST_IN_MEDIANS = 8
FIXED_COST_RANGE_NS = (4_000, 16_000)


def cpu_track(timeline: Timeline, known: Track) -> Track:
    host = timeline.host
    operators = host.take((host.thread == MAIN_THREAD) & (host.kind == HostKind.OPERATOR))
    track = between_calls(timeline, thread_track(timeline, MAIN_THREAD))
    edges_ns = np.unique(np.concatenate((operators.start_ns, operators.end_ns)))
    inside = Track.covering(operators.start_ns, operators.end_ns).at(edges_ns[:-1]) == 1
    starts_ns, ends_ns = edges_ns[:-1][inside], edges_ns[1:][inside]
    if len(starts_ns):
        median_ns = np.median(ends_ns - starts_ns)
        fixed_ns = int(np.clip(FIXED_COST_IN_MEDIANS * median_ns, *FIXED_COST_RANGE_NS))
        track = track.paint(starts_ns + fixed_ns, ends_ns, Cause.COMPUTE, (Cause.DISPATCH,))
    collectives = host.take(host.kind == HostKind.COLLECTIVE)
    track = track.paint(
        collectives.start_ns, collectives.end_ns, Cause.COMMUNICATION, (Cause.PYTHON,)
    )
    return known.filled_from(track)
