from whyidle.model.cause import Cause
from whyidle.rules.rule import Case, Claim, Rule

# cuDNN's autotuning runs out of memory on purpose, a few times, during warm-up.
FEWEST_RETRIES = 3


def _retries(case: Case) -> int:
    run, steady = case.run, case.account.steady
    if run is None or steady is None:
        return case.timeline.out_of_memory_events if case.timeline else 0
    since_ns = int(run.steps.start_ns[steady][0])
    earlier = [each.settings.allocator_retries for each in run.readings if each.at_ns <= since_ns]
    return (run.settings.allocator_retries or 0) - ((earlier[-1] if earlier else 0) or 0)


def check(case: Case) -> Claim | None:
    retries, settings = _retries(case), case.settings
    if retries < FEWEST_RETRIES or not case.account.on_gpu:
        return None
    share = case.share(Cause.ALLOCATOR)
    return Claim(
        f"GPU memory ran out {retries:,} times, and each time the cache was emptied to make room.",
        [
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use smaller batches with "
            "gradient accumulation."
        ],
        case.where(case.lines(Cause.ALLOCATOR)),
        {
            "allocator_retries": retries,
            "reserved_bytes": settings.reserved_bytes,
            "memory_bytes": settings.memory_bytes,
        },
        {Cause.ALLOCATOR: share} if case.loses_real_time(share) else {},
    )


RULE = Rule(
    "memory-pressure",
    "making room in GPU memory",
    problem="GPU memory is at its limit, so the allocator keeps emptying its cache to go on.",
    evidence="Three or more allocator retries after warm-up, or out-of-memory events in a trace. "
    "Memory that is merely full proves nothing.",
    remedy="Expandable segments, or smaller batches with gradient accumulation.",
    check=check,
)
