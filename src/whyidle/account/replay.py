"""Times a trace again with some causes taken out, keeping what each event had to wait for.

host     |launch a|launch b|--- sync ---|- python -|launch c|
device            |---- a ----|-- b --|                     |- c -|

A kernel waits for its launch, for its stream, and for any other stream whose end it followed. A
sync waits for all that had ended when it returned. Everything else on the host just takes time.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from whyidle.account.host import is_blocking
from whyidle.account.track import Track, covered_ns, union
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Floats, Ints
from whyidle.model.timeline import DeviceEvents, DeviceKind, HostKind, Timeline

NEVER_NS = -1e18
# A kernel that starts this soon after another stream's end, and long after all else, waited for it.
FOLLOWING_NS = 20_000
# A launch that takes this long, and returns as a kernel ends, was waiting for room in the queue.
FULL_QUEUE_NS = 500_000
USUAL_GAP_NS = 1_000

Removal = Mapping[Cause, float]  # How much of each cause goes, from 0 to 1.


@dataclass
class Outcome:
    span_ns: float
    busy_ns: float


class Replay:
    def __init__(self, timeline: Timeline, work: DeviceEvents, host: Track) -> None:
        self._work, self._host, self._zero_ns = work, host, int(work.start_ns[0])
        calls, launched = timeline.host, work.launch != ABSENT
        blocking = is_blocking(timeline)
        ended_ns = np.append(-(2**62), np.sort(work.end_ns))
        freed_ns = calls.end_ns - ended_ns[np.searchsorted(ended_ns[1:], calls.end_ns, "right")]
        is_long = (calls.kind == HostKind.LAUNCH) & (calls.end_ns - calls.start_ns > FULL_QUEUE_NS)
        waiting = blocking | (is_long & (freed_ns < FOLLOWING_NS))
        launchers = calls.thread[work.launch[launched]]
        rows = waiting & np.isin(calls.thread, np.append(np.unique(launchers), 0))
        self._waits = starts_ns, ends_ns = union(calls.start_ns[rows], calls.end_ns[rows])
        self._in_wait = Track.covering(starts_ns, ends_ns)
        self._is_sync, self._is_copy = (
            Track.covering(calls.start_ns[each], calls.end_ns[each]).at(starts_ns) == 1
            for each in (blocking, blocking & (calls.kind == HostKind.COPY))
        )
        done_ns = np.append(NEVER_NS, np.sort(work.end_ns) - self._zero_ns)
        last_ns = done_ns[np.searchsorted(done_ns[1:], ends_ns - self._zero_ns, "right")]
        self._returning_ns = (
            ends_ns - self._zero_ns - np.maximum(starts_ns - self._zero_ns, last_ns)
        )

        launch_ns = np.minimum(np.append(calls.end_ns, 0)[work.launch], work.start_ns)
        self._after_wait = np.searchsorted(ends_ns, launch_ns, "right")
        # A call that blocks has handed its work over as it begins.
        self._launch_ns = np.minimum(launch_ns, np.append(starts_ns, 2**62)[self._after_wait])
        self._earlier = _earlier_in_stream(work)
        self._other, self._delays_ns = self._dependencies(launched)
        order = np.concatenate(
            (
                2 * (work.end_ns - self._zero_ns) + 2 * (work.end_ns == work.start_ns),
                2 * (ends_ns - self._zero_ns) + 1,
            )
        )
        in_order = np.argsort(order, kind="stable")
        self._order, self._event_order = in_order.tolist(), in_order[in_order < len(work)]

    def _dependencies(self, launched: np.ndarray) -> tuple[Ints, Floats]:
        """The other stream's event, and how long after each of the three an event can start."""
        work, count = self._work, len(self._work)
        ends_ns = np.append(work.end_ns - self._zero_ns, NEVER_NS)
        starts_ns = work.start_ns - self._zero_ns
        by_end = np.argsort(work.end_ns, kind="stable")
        latest = np.append(ABSENT, by_end)[
            np.searchsorted(work.end_ns[by_end], work.start_ns, "right")
        ]
        since_launch_ns = np.where(launched, work.start_ns - self._launch_ns, np.inf)
        since_earlier_ns = starts_ns - ends_ns[self._earlier]
        followed = (starts_ns - ends_ns[latest] < FOLLOWING_NS) & (
            np.minimum(since_launch_ns, since_earlier_ns) > FOLLOWING_NS
        )
        # A collective takes what was computed before it, and what comes after it takes its result.
        is_collective = np.append(work.kind == DeviceKind.COLLECTIVE, False)
        other = np.where(followed | is_collective[:count] | is_collective[latest], latest, ABSENT)
        other[(other == np.arange(count)) | (other == self._earlier)] = ABSENT
        since_ns = np.array([since_launch_ns, since_earlier_ns, starts_ns - ends_ns[other]])
        # The one that it waited for keeps its recorded delay. The others get the usual one.
        binding = since_ns.argmin(0) == np.arange(3)[:, None]
        usual_ns = [
            np.median(row[own]) if own.any() else USUAL_GAP_NS
            for row, own in zip(since_ns, binding, strict=True)
        ]
        limits_ns = np.minimum(usual_ns, [FOLLOWING_NS, 5 * USUAL_GAP_NS, FOLLOWING_NS])
        delays_ns = np.where(binding, since_ns, np.minimum(since_ns, limits_ns[:, None]))
        delays_ns[0, ~launched] = NEVER_NS
        return other, delays_ns

    def _without(self, removal: Removal, times_ns: Ints) -> Floats:
        """Host times, less what has been removed by then."""
        edges_ns, causes, waiting = self._host.align(self._in_wait)
        shares = np.array([removal.get(cause, 0) for cause in Cause] + [0])[causes] * (waiting == 0)
        shares[0] = 0
        removed_ns = np.append(0, np.cumsum(np.diff(edges_ns) * shares[:-1]))
        piece = np.searchsorted(edges_ns, times_ns, "right") - 1
        gone_ns: Floats = removed_ns[piece] + (times_ns - edges_ns[piece]) * shares[piece]
        return times_ns - self._zero_ns - gone_ns

    def run(self, removal: Removal) -> Outcome:
        work, count = self._work, len(self._work)
        kept = np.ones(len(DeviceKind))
        kept[[DeviceKind.KERNEL, DeviceKind.FILL]] = 1 - removal.get(Cause.COMPUTE, 0)
        kept[DeviceKind.COPY] = 1 - removal.get(Cause.COPY, 0)
        kept[DeviceKind.COLLECTIVE] = 1 - removal.get(Cause.COMMUNICATION, 0)
        lengths_ns = (work.end_ns - work.start_ns) * kept[work.kind]
        times_ns = self._without(removal, np.concatenate((self._launch_ns, *self._waits)))
        launch_ns, (begun_ns, returned_ns) = times_ns[:count], times_ns[count:].reshape(2, -1)
        waited = np.where(self._is_sync, 1 - removal.get(Cause.SYNC, 0), 1)
        waited = waited * np.where(self._is_copy, kept[DeviceKind.COPY], 1)
        # Nothing before the first event is known, so it starts when it did, by the host's clock.
        origin_ns = float(self._without(removal, work.start_ns[:1])[0])
        # A CUDA graph takes out the latency of launches, but not the gap between two kernels.
        latency_ns = np.maximum(self._delays_ns - USUAL_GAP_NS, 0)
        delays_ns = self._delays_ns - latency_ns * removal.get(Cause.QUEUED, 0)
        columns = (
            launch_ns + delays_ns[0],
            self._after_wait,
            self._earlier,
            delays_ns[1],
            self._other,
            delays_ns[2],
            lengths_ns,
        )
        # A view hands out one number at a time, where a list would hold millions at once.
        events = zip(*(each[self._event_order].data for each in columns), strict=True)
        waits = [
            *zip(
                begun_ns.tolist(),
                returned_ns.tolist(),
                self._returning_ns.tolist(),
                waited.tolist(),
                strict=True,
            )
        ]
        ends_ns = np.array(_retimed(self._order, events, waits, origin_ns))
        starts_ns = ends_ns - lengths_ns
        busy_ns = covered_ns(starts_ns.astype(np.int64), ends_ns.astype(np.int64))
        return Outcome(max(float(ends_ns.max() - starts_ns.min()), 1), busy_ns)


def _retimed(
    order: list[int],
    events: Iterator[tuple[Any, ...]],
    waits: list[tuple[float, float, float, float]],
    origin_ns: float,
) -> list[float]:
    """When each device event now ends. Those come in `order`, whose higher indices are waits."""
    count = len(order) - len(waits)
    ends_ns = [NEVER_NS] * count + [NEVER_NS + origin_ns]
    shifts_ns, done_ns = [0.0] * (len(waits) + 1), NEVER_NS
    for index in order:
        if index < count:
            launch, wait, earlier, gap, other, lag, length = next(events)
            start = launch + shifts_ns[wait]  # Calls to max would double the time of this loop.
            if (free := ends_ns[earlier] + gap) > start:
                start = free
            if (free := ends_ns[other] + lag) > start:
                start = free
            ends_ns[index] = end = (start if start > NEVER_NS / 2 else origin_ns) + length
            if end > done_ns:
                done_ns = end
        else:
            begun, returned, returning, waited = waits[index - count]
            start = begun + shifts_ns[index - count]
            shifts_ns[index - count + 1] = (
                start + waited * (max(done_ns - start, 0) + returning) - returned
            )
    return ends_ns[:count]


def _earlier_in_stream(work: DeviceEvents) -> Ints:
    by_stream = np.argsort(work.stream, kind="stable")
    same = work.stream[by_stream[1:]] == work.stream[by_stream[:-1]]
    earlier = np.full(len(work), ABSENT)
    earlier[by_stream[1:][same]] = by_stream[:-1][same]
    return earlier
