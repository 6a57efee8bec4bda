"""Interval arithmetic on step functions of time."""

from dataclasses import dataclass

import numpy as np

from whyidle.model.columns import ABSENT, Ints, Mask

DAWN_NS = -(2**62)


def union(start_ns: Ints, end_ns: Ints) -> tuple[Ints, Ints]:
    """The same time as sorted intervals that neither overlap nor touch."""
    real = end_ns > start_ns
    order = np.argsort(start_ns[real], kind="stable")
    starts, reach = start_ns[real][order], np.maximum.accumulate(end_ns[real][order])
    opens = np.ones(len(starts), dtype=bool)
    opens[1:] = starts[1:] > reach[:-1]
    return starts[opens], reach[np.roll(opens, -1)]


def covered_ns(start_ns: Ints, end_ns: Ints) -> int:
    starts, ends = union(start_ns, end_ns)
    return int((ends - starts).sum())


def nesting_depth(start_ns: Ints, end_ns: Ints) -> Ints:
    """For intervals sorted by start, outermost first: how many earlier ones are still open."""
    # An empty interval closes just after it opens, so that it never counts as its own past.
    closes = np.sort(np.where(end_ns > start_ns, 2 * end_ns, 2 * end_ns + 1) - 2 * start_ns[:1])
    opens = 2 * (start_ns - start_ns[:1])
    return np.arange(len(start_ns)) - np.searchsorted(closes, opens, "right")


@dataclass(frozen=True)
class Track:
    """`values[i]` holds from `edges_ns[i]` until the next edge. The first edge is DAWN_NS."""

    edges_ns: Ints
    values: Ints

    @classmethod
    def of(cls, edges_ns: Ints, values: Ints, before: int = ABSENT) -> "Track":
        return cls(np.append(DAWN_NS, edges_ns), np.append(before, values))

    @classmethod
    def constant(cls, value: int) -> "Track":
        return cls(np.array([DAWN_NS]), np.array([value], dtype=np.int64))

    @classmethod
    def covering(cls, start_ns: Ints, end_ns: Ints) -> "Track":
        """1 inside the intervals and 0 outside."""
        edges = np.column_stack(union(start_ns, end_ns)).ravel()
        return cls.of(edges, 1 - np.arange(len(edges)) % 2, before=0)

    def at(self, times_ns: Ints) -> Ints:
        return self.values[np.searchsorted(self.edges_ns, times_ns, "right") - 1]

    def align(self, other: "Track") -> tuple[Ints, Ints, Ints]:
        """The edges of both, and each one's values there."""
        edges = np.sort(np.concatenate((self.edges_ns, other.edges_ns)), kind="stable")
        edges = edges[np.append(True, edges[1:] != edges[:-1])]
        return edges, self.at(edges), other.at(edges)

    def paint(
        self, start_ns: Ints, end_ns: Ints, value: int, only_over: tuple[int, ...] = ()
    ) -> "Track":
        if not len(start_ns):
            return self
        edges, values, inside = self.align(Track.covering(start_ns, end_ns))
        chosen = (inside == 1) & np.isin(values, only_over) if only_over else inside == 1
        return Track(edges, np.where(chosen, value, values)).simplified()

    def filled_from(self, other: "Track", blank: int = ABSENT) -> "Track":
        edges, ours, theirs = self.align(other)
        return Track(edges, np.where(ours == blank, theirs, ours)).simplified()

    def simplified(self) -> "Track":
        changes = np.append(True, self.values[1:] != self.values[:-1])
        return Track(self.edges_ns[changes], self.values[changes])

    def pieces(self, from_ns: int, to_ns: int) -> tuple[Ints, Ints, Ints]:
        """Start, end and value of each piece between two times."""
        first = int(np.searchsorted(self.edges_ns, from_ns, "right")) - 1
        last = max(int(np.searchsorted(self.edges_ns, to_ns, "left")), first + 1)
        starts = np.maximum(self.edges_ns[first:last], from_ns)
        return starts, np.append(starts[1:], to_ns), self.values[first:last]

    def totals_ns(self, from_ns: int, to_ns: int) -> dict[int, int]:
        starts, ends, values = self.pieces(from_ns, to_ns)
        return {value: ns for value, ns in sum_by(values, ends - starts).items() if ns}

    def holds(self, *values: int) -> "Clock":
        return Clock(self, np.isin(self.values, values))


class Clock:
    """Time that passes only while a track holds certain values."""

    def __init__(self, track: Track, running: Mask) -> None:
        self._edges_ns = track.edges_ns
        self._running = running & (track.edges_ns > DAWN_NS)
        passed_ns = np.diff(track.edges_ns) * self._running[:-1]
        self._at_edges_ns: Ints = np.append(0, np.cumsum(passed_ns))

    def read(self, times_ns: Ints) -> Ints:
        piece = np.searchsorted(self._edges_ns, times_ns, "right") - 1
        since_ns: Ints = (times_ns - self._edges_ns[piece]) * self._running[piece]
        return self._at_edges_ns[piece] + since_ns

    def between(self, start_ns: Ints, end_ns: Ints) -> Ints:
        return self.read(end_ns) - self.read(start_ns)

    def when(self, readings_ns: Ints) -> Ints:
        """The earliest time of each reading, or a time past the last edge if it never comes."""
        piece = np.maximum(np.searchsorted(self._at_edges_ns, readings_ns, "left") - 1, 0)
        return self._edges_ns[piece] + readings_ns - self._at_edges_ns[piece]


def sum_by(keys: Ints, amounts: Ints) -> dict[int, int]:
    distinct, group = np.unique(keys, return_inverse=True)
    totals = np.zeros(len(distinct), dtype=np.int64)
    np.add.at(totals, group, amounts)
    return dict(zip(distinct.tolist(), totals.tolist(), strict=True))
