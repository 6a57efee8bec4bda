"""Turns a timeline into one device's causes over time, for a trace and a live window alike."""

from dataclasses import replace

import numpy as np

from whyidle.account.cpu import cpu_track, runtime_track
from whyidle.account.gpu import gpu_profile
from whyidle.account.result import Profile
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT
from whyidle.model.timeline import Timeline


def profile_of(
    timeline: Timeline, device: str, known: Track, period_ns: tuple[int, int]
) -> Profile:
    """`known` is what hooks or stacks say of the host. A CPU's activity is that of the period."""
    index = int(device.partition(":")[2] or ABSENT)
    if device.startswith("cpu"):
        is_graph = timeline.graph_runtime
        track = runtime_track(timeline, known, index) if is_graph else cpu_track(timeline, known)
        busy_ns = track.totals_ns(*period_ns).get(Cause.COMPUTE)
        return Profile(track, activity_ns=busy_ns, activity_span_ns=period_ns[1] - period_ns[0])
    profile = gpu_profile(timeline, index, known)
    assert profile.work is not None and profile.track is not None
    if not timeline.graph_runtime:
        return profile
    # Its window begins and ends on an empty queue, where no launch explains the gap.
    working = Track.covering(profile.work.start_ns[:1], profile.work.end_ns.max(keepdims=True))
    edges_ns, inside, causes = working.align(runtime_track(timeline, known, None))
    outside = Track(edges_ns, np.where(inside == 1, ABSENT, causes))
    return replace(profile, track=outside.filled_from(profile.track))


def causes_in(track: Track, from_ns: int, to_ns: int) -> dict[Cause, float]:
    return {Cause(cause): ns for cause, ns in track.totals_ns(from_ns, to_ns).items()}
