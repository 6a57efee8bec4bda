"""The one place where time is shared out into a ledger, whatever it was measured by.

Profiling slows the host, so a window never sets the span. It only shares out what is left.
"""

from collections import Counter
from typing import Literal, NamedTuple, TypeVar

from whyidle.model.cause import WORKING, Cause
from whyidle.model.ledger import Ledger

K = TypeVar("K")
Amounts = dict[Cause, float]


class Distortion(NamedTuple):
    """How far profiled time may differ from the time that the ledger is of."""

    least_dispatch: float  # As a multiple of the profiled dispatch.
    most_dispatch: float
    # A CPU's arithmetic and its Python slow down together, by up to this much. Past that, the
    # profiled steps were not like the others. A GPU's time stands as it was measured.
    most_slowdown: float | None


UNDISTORTED = Distortion(1, 1, None)
# By whether the device is a GPU, and whether a graph runtime starts the operators. On a GPU, gaps
# that only the profiler opened are dispatch, so that may shrink to nothing.
WINDOW_DISTORTIONS = {
    (True, False): Distortion(0, 1, None),
    (True, True): Distortion(0, 1.5, None),
    (False, False): Distortion(0.3, 0.75, 1.5),
    (False, True): Distortion(0.3, 1, 1.5),
}


def added(*parts: dict[K, float]) -> dict[K, float]:
    total: Counter[K] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def scaled(amounts: dict[K, float], limit_ns: float, largest_factor: float = 1) -> dict[K, float]:
    total_ns = sum(amounts.values())
    factor = min(max(limit_ns, 0) / total_ns, largest_factor) if total_ns else 0
    return {key: ns * factor for key, ns in amounts.items()}


def apportion(
    span_ns: int,
    per: Literal["step", "trace"],
    timed: Amounts,
    profiled: Amounts,
    distortion: Distortion = UNDISTORTED,
) -> Ledger:
    """`timed` is what hooks and stack samples found, and `profiled` what a profiler did.

    The surest evidence is served first: a GPU's own work, then `timed`, then the rest.
    """
    stands = WORKING if distortion.most_slowdown is None else ()
    working = scaled({cause: ns for cause, ns in profiled.items() if cause in stands}, span_ns)
    timed = scaled(timed, span_ns - sum(working.values()))
    room_ns = span_ns - sum(working.values()) - sum(timed.values())
    rest = {cause: ns for cause, ns in profiled.items() if cause not in stands}
    dispatch_ns = rest.pop(Cause.DISPATCH, 0)
    wanted_ns = max(room_ns - sum(rest.values()), distortion.least_dispatch * dispatch_ns)
    rest[Cause.DISPATCH] = min(wanted_ns, distortion.most_dispatch * dispatch_ns)
    amounts = added(working, timed, scaled(rest, room_ns, distortion.most_slowdown or 1))
    causes_ns = {cause: int(ns) for cause, ns in sorted(amounts.items()) if ns >= 1}
    if Cause.COMPUTE in profiled:
        causes_ns.setdefault(Cause.COMPUTE, 0)  # Measured, even where it comes to nothing.
    left_ns = span_ns - sum(causes_ns.values())
    # A few nanoseconds are rounding, not a cause.
    is_rounding = causes_ns and left_ns <= len(Cause)
    last = max(causes_ns, key=causes_ns.__getitem__) if is_rounding else Cause.UNEXPLAINED
    return Ledger(span_ns, causes_ns | {last: causes_ns.get(last, 0) + left_ns}, per)
