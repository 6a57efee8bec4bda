from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.common.stalls import occurrences, stall

# One full collection can fill much of a short run, and says nothing about a long one.
FEWEST_UNFORCED = 3


def check(context: DeviceContext) -> Claim | None:
    claim = stall(context, Cause.GC, "garbage collections", "Take gc.collect() out of the loop.")
    if claim is None:
        return None
    forced = context.run is None or any("collect(" in (place.code or "") for place in claim.where)
    claim.evidence["forced"] = forced
    if forced:
        claim.fixes = ["gc=rare"]
        return claim
    claim.advice = ["Python starts these by itself. Call gc.freeze() once the data is loaded."]
    claim.fixes = ["gc=freeze"]
    if (occurrences(context, Cause.GC) or 0) >= FEWEST_UNFORCED:
        return claim
    context.notes.append(
        "The gc time is one or two long collections. A longer run shows if they recur."
    )
    return None


RULE = Rule(
    "forced-gc",
    "collecting garbage",
    problem="Training waits for Python's garbage collector.",
    evidence="Time in collections, whether the job forces them or Python starts them.",
    remedy="Stop calling `gc.collect()`. If Python starts them, call `gc.freeze()` after set-up.",
    check=check,
)
