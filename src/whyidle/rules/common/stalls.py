"""What the rules about work between steps have in common."""

from whyidle.account.steps import in_steps
from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext


def occurrences(context: DeviceContext, cause: Cause) -> int | None:
    """How often a hook timed this cause in the steady state, trifles aside. None for a trace."""
    run, steady = context.run, context.account.steady
    if run is None or steady is None:
        return None
    own_ns = run.spans.own_ns[
        (run.spans.cause == cause) & in_steps(run.steps, steady, run.spans.end_ns)
    ]
    return int((own_ns >= 0.1 * own_ns.max(initial=0)).sum())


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
