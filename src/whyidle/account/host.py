"""What the host was doing at each moment."""

import numpy as np

from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Mask
from whyidle.model.timeline import MAIN_THREAD, DeviceKind, HostKind, Timeline

# Getting from one operator to the next through the framework's own Python takes up to this
# long. It is part of the cost of dispatch; only what exceeds it is the job's Python.
CALL_ALLOWANCE_NS = 40_000

RUNTIME_KINDS = (HostKind.RUNTIME, HostKind.LAUNCH, HostKind.GRAPH_LAUNCH, HostKind.COPY)


def is_blocking(timeline: Timeline) -> Mask:
    """The calls that wait for the device. Copies to or from pageable memory are among them."""
    host, device = timeline.host, timeline.device
    is_asynchronous = np.array(["Async" in name for name in timeline.names], dtype=bool)
    is_pageable = np.array(["Pageable" in name for name in timeline.names], dtype=bool)
    blocking: Mask = (host.kind == HostKind.SYNC) | (
        (host.kind == HostKind.COPY) & ~is_asynchronous[host.name]
    )
    copies = (device.kind == DeviceKind.COPY) & is_pageable[device.name] & (device.launch != ABSENT)
    blocking[device.launch[copies]] = True
    return blocking


def thread_track(timeline: Timeline, thread: int, blocking: Mask) -> Track:
    """ABSENT where the thread was in no recorded call."""
    own = timeline.host.thread == thread
    host, track = timeline.host.take(own), Track.constant(ABSENT)
    layers = [
        (np.isin(host.kind, (HostKind.OPERATOR, *RUNTIME_KINDS)), Cause.DISPATCH),
        (blocking[own], Cause.SYNC),
        (host.kind == HostKind.ALLOCATION, Cause.ALLOCATOR),
        (host.kind == HostKind.INPUT, Cause.INPUT),
        (host.kind == HostKind.COMPILE, Cause.COMPILE),
    ]
    for rows, cause in layers:
        track = track.paint(host.start_ns[rows], host.end_ns[rows], cause)
    return track


def between_calls(timeline: Timeline, calls: Track) -> Track:
    """Fills the time between recorded calls, where the trace shows enough to judge it."""
    host = timeline.host
    operators = np.isin(
        host.kind, (HostKind.OPERATOR, *[HostKind.RUNTIME] * timeline.graph_runtime)
    )
    if not operators.any():
        return calls.filled_from(Track.constant(Cause.UNEXPLAINED))
    # Traced lines show the host before its first operator too.
    seen = np.array(
        [timeline.lines.start_ns[:1].min(initial=host.start_ns.min()), host.end_ns.max()]
    )
    track = calls.filled_from(
        Track.of(seen, np.array([Cause.PYTHON, Cause.UNEXPLAINED]), Cause.UNEXPLAINED)
    )
    resumes_ns = calls.edges_ns[1:][calls.values[1:] == ABSENT]
    return track.paint(resumes_ns, resumes_ns + CALL_ALLOWANCE_NS, Cause.DISPATCH, (Cause.PYTHON,))


def host_tracks(timeline: Timeline, launchers: list[int], known: Track) -> dict[int, Track]:
    """For the main thread and each launching one: what held it up. `known` overrides.

    Autograd's thread has nothing to do until the main thread gives it work, and the main thread
    waits while autograd's runs, so each one's blanks are filled from the others.
    """
    blocking = is_blocking(timeline)
    threads = {each: thread_track(timeline, each, blocking) for each in {MAIN_THREAD, *launchers}}
    tracks = {}
    for thread, calls in threads.items():
        for other in sorted(threads.keys() - {thread}):
            calls = calls.filled_from(threads[other])
        tracks[thread] = known.filled_from(between_calls(timeline, calls))
    return tracks
