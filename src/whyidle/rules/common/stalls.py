"""What the rules about work between steps have in common."""

import numpy as np

from whyidle.account.steps import FEWEST_CLEAN_STEPS, in_steps, step_at, step_times
from whyidle.model.cause import Cause
from whyidle.model.columns import Ints
from whyidle.model.recording import Spans
from whyidle.rules.common.rule import Claim, DeviceContext

FEWEST_SLOWER_STEPS = 3


def _steady_spans(context: DeviceContext, cause: Cause) -> Spans | None:
    run, steady = context.run, context.account.steady
    if run is None or steady is None:
        return None
    return run.spans.take(
        (run.spans.cause == cause) & in_steps(run.steps, steady, run.spans.end_ns)
    )


def occurrences(context: DeviceContext, cause: Cause) -> int | None:
    """How often a hook timed this cause in the steady state, trifles aside. None for a trace."""
    if (spans := _steady_spans(context, cause)) is None:
        return None
    return int((spans.own_ns >= 0.1 * spans.own_ns.max(initial=0)).sum())


def with_slower_steps(context: DeviceContext, times_ns: Ints, timed_ns: float) -> float | None:
    """Return a stall's share of the time, with what the steps that it falls in lose besides.

    On a CPU those have cold caches, pages to copy after a fork, or a backward pass to compile.
    """
    if context.run is None or context.account.on_gpu:
        return None
    times = step_times(context.run)
    is_hit = np.isin(np.arange(len(times.steady)), step_at(context.run.steps, times_ns))
    hit_ns, others_ns = (times.own_ns[times.steady & each] for each in (is_hit, ~is_hit))
    if len(hit_ns) < FEWEST_SLOWER_STEPS or len(others_ns) < FEWEST_CLEAN_STEPS:
        return None
    if np.median(hit_ns) <= np.quantile(others_ns, 0.9):
        return None
    extra_ns = len(hit_ns) * float(np.median(hit_ns) - np.median(others_ns))
    return (timed_ns + extra_ns) / int(times.total_ns[times.steady].sum())


def stall(context: DeviceContext, cause: Cause, activity: str, advice: str) -> Claim | None:
    share, count = context.share(cause), occurrences(context, cause)
    if not context.loses_real_time(share):
        return None
    rates = context.account.throughput
    claim = Claim(
        f"Training waits for {activity}.",
        [advice],
        context.where(context.lines(cause)),
        {},
        {cause: share},
    )
    if spans := _steady_spans(context, cause):
        claim.curable_share = with_slower_steps(context, spans.end_ns, int(spans.own_ns.sum()))
    in_library = (
        any("-packages" in each.file for each in claim.where[:1]) or cause == Cause.EVALUATION
    )
    if in_library and (control := context.control(cause.label)):
        claim.advice.insert(
            0, f"Do it less often: raise {control.phrase()}. {control.caveat}".strip()
        )
    if count and rates.step_ms and rates.steady_steps:
        each_ms = share * rates.step_ms * rates.steady_steps / count
        claim.evidence = {"count": count, "mean_ms": round(each_ms, 1)}
        claim.message = (
            f"Training waits for {activity}: {count:,} in {rates.steady_steps:,} steps, "
            f"{each_ms:,.0f} ms{' each' * (count > 1)}."
        )
    return claim
