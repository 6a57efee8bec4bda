from whyidle.model.cause import Cause
from whyidle.model.timeline import HostKind
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.common.stalls import occurrences

# The first few allocations fill the cache, as they should.
FEWEST_CALLS = 8


def check(context: DeviceContext) -> Claim | None:
    share, emptied = context.share(Cause.ALLOCATOR), occurrences(context, Cause.ALLOCATOR)
    if not context.loses_real_time(share):
        return None
    calls = None
    if context.timeline is not None:
        host, (from_ns, to_ns) = context.timeline.host, context.profile.judged_ns
        judged = (host.end_ns >= from_ns) & (host.start_ns <= to_ns)
        calls = int((judged & (host.kind == HostKind.ALLOCATION)).sum())
    if not emptied and (calls or 0) < FEWEST_CALLS:
        return None
    advice = (
        "Stop calling empty_cache() in the loop."
        if emptied
        else "Leave the caching allocator on, and take any empty_cache() out of the loop."
    )
    return Claim(
        "GPU memory is given back to the driver and asked for again, all through training.",
        [f"{advice} The job will hold more memory."],
        context.where(context.lines(Cause.ALLOCATOR)),
        {"driver_calls": calls, "empty_cache_calls": emptied},
        {Cause.ALLOCATOR: share},
        fixes=["empty_cache=rare"] if emptied else [],
    )


RULE = Rule(
    "allocator-churn",
    "allocating and freeing GPU memory",
    problem="Memory is allocated from the driver, or freed to it, in the steady state.",
    evidence="Idle time in repeated `cudaMalloc` or `cudaFree` calls, or in `empty_cache()`.",
    remedy="Keep the allocator's cache. It costs memory.",
    check=check,
)
