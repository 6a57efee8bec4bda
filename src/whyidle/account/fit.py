"""Fits what the window saw into the time of an unprofiled step.

Profiling slows the host, so the window never sets the span. It only shares out what is left.
"""

from typing import TypeVar

from whyidle.model.cause import WORKING, Cause

K = TypeVar("K")
Amounts = dict[Cause, float]

# How much of the dispatch time under the profiler is still there without it.
DISPATCH_KEPT = (0.3, 0.75)
# Past this, the profiled steps were not like the others, and the excess is not explained.
LARGEST_STRETCH = 1.5


def added(*parts: dict[K, float]) -> dict[K, float]:
    total: dict[K, float] = {}
    for part in parts:
        for key, amount in part.items():
            total[key] = total.get(key, 0) + amount
    return total


def _scaled(amounts: Amounts, limit_ns: float, largest_factor: float = 1.0) -> Amounts:
    total_ns = sum(amounts.values())
    factor = min(max(limit_ns, 0) / total_ns, largest_factor) if total_ns else 0
    return {cause: ns * factor for cause, ns in amounts.items()}


def _with_dispatch_fitted(seen: Amounts, room_ns: float) -> Amounts:
    dispatch_ns = seen.get(Cause.DISPATCH, 0)
    left_ns = room_ns - (sum(seen.values()) - dispatch_ns)
    kept_ns = min(max(left_ns, DISPATCH_KEPT[0] * dispatch_ns), DISPATCH_KEPT[1] * dispatch_ns)
    return seen | {Cause.DISPATCH: kept_ns}


def _joined(*parts: Amounts) -> Amounts:
    return {cause: sum(part.get(cause, 0) for part in parts) for cause in Cause}


def fit_host_only(span_ns: float, timed: Amounts) -> Amounts:
    return _scaled(timed, span_ns)


def fit_cpu(span_ns: float, timed: Amounts, seen: Amounts) -> Amounts:
    """A busy neighbour slows operators and Python alike, so here all of `seen` scales together."""
    timed = _scaled(timed, span_ns)
    room_ns = span_ns - sum(timed.values())
    seen = _with_dispatch_fitted(seen, room_ns)
    return _joined(timed, _scaled(seen, room_ns, LARGEST_STRETCH))


def fit_gpu(span_ns: float, timed: Amounts, seen: Amounts) -> Amounts:
    """The profiler does not slow the device, so its time stands as it was measured."""
    working = _scaled({cause: seen.get(cause, 0) for cause in WORKING}, span_ns)
    timed = _scaled(timed, span_ns - sum(working.values()))
    room_ns = span_ns - sum(working.values()) - sum(timed.values())
    idle = {cause: ns for cause, ns in seen.items() if cause not in WORKING}
    # Gaps that only the profiler opened are dispatch, so that shrinks first, to nothing if need be.
    excess_ns = max(sum(idle.values()) - room_ns, 0)
    idle[Cause.DISPATCH] = max(idle.get(Cause.DISPATCH, 0) - excess_ns, 0)
    return _joined(working, timed, _scaled(idle, room_ns))


def fit_graph(span_ns: float, timed: Amounts, seen: Amounts, on_gpu: bool) -> Amounts:
    """Here `timed` holds only time in which the device had nothing, so it stands as measured."""
    if on_gpu:
        fitted = fit_gpu(span_ns, timed, seen)
        if sum(fitted.values()) < span_ns and seen.get(Cause.DISPATCH):
            room_ns = span_ns - sum(fitted.values())
            fitted[Cause.DISPATCH] += min(room_ns, (LARGEST_STRETCH - 1) * seen[Cause.DISPATCH])
        return fitted
    # A call that compiles also computes, which its hook cannot tell apart.
    excess_ns = max(sum(timed.values()) + seen.get(Cause.COMPUTE, 0) - span_ns, 0)
    timed = timed | {Cause.COMPILE: max(timed.get(Cause.COMPILE, 0) - excess_ns, 0)}
    timed = _scaled(timed, span_ns)
    room_ns = span_ns - sum(timed.values())
    if sum(seen.values()) > room_ns:
        seen = _with_dispatch_fitted(seen, room_ns)
    return _joined(timed, _scaled(seen, room_ns, LARGEST_STRETCH))
