"""Gives every nanosecond of a GPU to one cause.

host     |- loader -|- operator -|launch|
device  ##|                             :      |####
          |<-- what the host was doing ->|queued|
"""

import numpy as np

from whyidle.account.host import host_tracks, is_blocking
from whyidle.account.result import Profile
from whyidle.account.track import Track, covered_ns
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Ints, Mask
from whyidle.model.timeline import MAIN_THREAD, DeviceEvents, DeviceKind, HostKind, Timeline

# A launched graph's kernels follow each other within microseconds. A longer hole was not recorded.
LONGEST_GRAPH_GAP_NS = 200_000

HOST_WORK = (Cause.DISPATCH, Cause.PYTHON)

MISSING_GRAPH_KERNELS = (
    "Gaps inside launched CUDA graphs are far longer than the work recorded there, so the "
    "graphs' kernels were probably not recorded. That time is unexplained, not idle."
)
MISSING_KERNELS = (
    "Some launches have no kernel in the trace, as when the profiler's buffer fills. "
    "The time around them is unexplained, not idle."
)


def gpu_profile(timeline: Timeline, index: int, known: Track) -> Profile:
    host, work, doubts = timeline.host, timeline.device.take(timeline.device.device == index), []
    reach_ns = np.maximum.accumulate(work.end_ns)
    enders = np.flatnonzero(work.start_ns[1:] > reach_ns[:-1]) + 1
    enders = enders[work.launch[enders] != ABSENT]
    opens_ns, closes_ns, launch = reach_ns[enders - 1], work.start_ns[enders], work.launch[enders]
    launched_ns = np.clip(host.end_ns[launch], opens_ns, closes_ns)

    track = Track.constant(Cause.UNEXPLAINED)
    launchers = np.unique(host.thread[launch]).tolist()
    tracks = host_tracks(
        timeline, np.unique(host.thread[work.launch[work.launch != ABSENT]]).tolist(), known
    )
    for thread, doing in tracks.items():
        own = host.thread[launch] == thread
        edges, inside, causes = Track.covering(opens_ns[own], launched_ns[own]).align(doing)
        track = Track(edges, np.where(inside == 1, causes, ABSENT)).filled_from(track)
    track = track.paint(launched_ns, closes_ns, Cause.QUEUED)

    span_ns = int(reach_ns[-1] - work.start_ns[0])
    for doubt, (starts_ns, ends_ns) in (
        (MISSING_GRAPH_KERNELS, _graph_holes(timeline, opens_ns, closes_ns)),
        (MISSING_KERNELS, _lost_kernel_holes(timeline, opens_ns, closes_ns)),
    ):
        track = track.paint(starts_ns, ends_ns, Cause.UNEXPLAINED)
        if (ends_ns - starts_ns).sum() > 0.05 * span_ns:
            doubts.append(doubt)

    for kinds, cause in (
        ((DeviceKind.COPY,), Cause.COPY),
        ((DeviceKind.COLLECTIVE,), Cause.COMMUNICATION),
        ((DeviceKind.KERNEL, DeviceKind.FILL), Cause.COMPUTE),
    ):
        rows = np.isin(work.kind, kinds)
        track = track.paint(work.start_ns[rows], work.end_ns[rows], cause)
    track = _charge_syncs(timeline, track, launchers)
    # What an evaluation computes is no training, however busy it keeps the GPU.
    launched = work.take(work.launch != ABSENT)
    for cause in (Cause.EVALUATION, Cause.ROLLOUT):
        own = launched.take(known.at(host.start_ns[launched.launch]) == cause)
        track = track.paint(own.start_ns, own.end_ns, cause)
    name = next((gpu.name for gpu in timeline.gpus if gpu.index == index), None)
    busy_ns = covered_ns(work.start_ns, work.end_ns)
    return Profile(track, tracks[MAIN_THREAD], work, tuple(doubts), name, busy_ns, span_ns)


def _gaps_holding(times_ns: Ints, opens_ns: Ints, closes_ns: Ints) -> Mask:
    ordered = np.sort(times_ns)
    return np.searchsorted(ordered, closes_ns) > np.searchsorted(ordered, opens_ns)


def _graph_holes(timeline: Timeline, opens_ns: Ints, closes_ns: Ints) -> tuple[Ints, Ints]:
    """Long gaps while a launched graph has work still to come."""
    host, device = timeline.host, timeline.device
    graphs = np.flatnonzero(host.kind == HostKind.GRAPH_LAUNCH)
    finished_ns = np.zeros(len(host), dtype=np.int64)
    launched = device.launch != ABSENT
    np.maximum.at(finished_ns, device.launch[launched], device.end_ns[launched])
    pending = Track.covering(host.end_ns[graphs], finished_ns[graphs]).holds(1)
    holes = pending.between(opens_ns, closes_ns) > LONGEST_GRAPH_GAP_NS
    holes |= _gaps_holding(host.end_ns[graphs[finished_ns[graphs] == 0]], opens_ns, closes_ns)
    return opens_ns[holes], closes_ns[holes]


def _lost_kernel_holes(timeline: Timeline, opens_ns: Ints, closes_ns: Ints) -> tuple[Ints, Ints]:
    host = timeline.host
    answered = np.zeros(len(host) + 1, dtype=bool)
    answered[timeline.device.launch] = True
    lost = (host.kind == HostKind.LAUNCH) & ~answered[:-1]
    # A driver call inside a runtime call launches the same kernel under another id.
    found = Track.covering(host.start_ns[answered[:-1]], host.end_ns[answered[:-1]])
    inner = found.holds(1).between(host.start_ns[lost], host.end_ns[lost]) > 0
    holes = _gaps_holding(host.end_ns[lost][~inner], opens_ns, closes_ns)
    return opens_ns[holes], closes_ns[holes]


def _charge_syncs(timeline: Timeline, track: Track, launchers: list[int]) -> Track:
    """A host that waited lost its lead. That much of the idle time after it is the sync's."""
    host = timeline.host
    waits = host.take(is_blocking(timeline) & np.isin(host.thread, launchers))
    if not len(waits):
        return track
    waits = waits.take(np.argsort(waits.end_ns, kind="stable"))
    lead_ns = track.holds(Cause.COMPUTE, Cause.COMMUNICATION).between(waits.start_ns, waits.end_ns)
    # Waits often come in runs, such as a copy and then a stream sync. The first one has the lead.
    waits, lead_ns = waits.take(lead_ns > 0), lead_ns[lead_ns > 0]
    # Any other idle time uses the lead up as well, but keeps its own cause.
    idle = track.holds(*(set(Cause) - {*WORKING, Cause.QUEUED, Cause.UNEXPLAINED}))
    # What is left of a lead at the next wait would still be there, were it not for the earlier one.
    leads_ns = np.cumsum(lead_ns)
    spent_ns = idle.when(
        leads_ns + np.maximum.accumulate(idle.read(waits.end_ns) - leads_ns + lead_ns)
    )
    until_ns = np.minimum(spent_ns, np.append(waits.start_ns[1:], spent_ns[-1:]))
    return track.paint(waits.end_ns, until_ns, Cause.SYNC, HOST_WORK)


def device_marks(timeline: Timeline, work: DeviceEvents, host_marks_ns: Ints) -> Ints:
    """For each host time, when the device finished what had been launched by then."""
    launched = work.take(work.launch != ABSENT)
    launch_ns = timeline.host.start_ns[launched.launch]
    order = np.argsort(launch_ns, kind="stable")
    done_ns = np.append(work.start_ns[0], np.maximum.accumulate(launched.end_ns[order]))
    return done_ns[np.searchsorted(launch_ns[order], host_marks_ns)]
