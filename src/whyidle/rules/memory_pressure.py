from whyidle.model.cause import Cause
from whyidle.rules.common.rule import (
    CHANGES_LEARNING,
    Claim,
    DeviceContext,
    MachineContext,
    Rule,
    numbered,
)

# cuDNN's autotuning runs out of memory on purpose, a few times, during warm-up.
FEWEST_RETRIES = 3
AT_THE_LIMIT = 0.98  # TensorFlow reserves up to 97% however little it needs.
LEAST_FAULTS_PER_S = 100
LEAST_SWAP_BYTES = 64 * 2**20


def _retries(context: DeviceContext) -> int:
    run, steady = context.run, context.account.steady
    if run is None or steady is None:
        return context.timeline.out_of_memory_events if context.timeline else 0
    since_ns = int(run.steps.start_ns[steady][0])
    earlier = [each.settings.allocator_retries for each in run.readings if each.at_ns <= since_ns]
    return (run.settings.allocator_retries or 0) - ((earlier[-1] if earlier else 0) or 0)


def check(context: DeviceContext) -> Claim | None:
    retries, settings = _retries(context), context.settings
    if retries < FEWEST_RETRIES or not context.account.on_gpu:
        return None
    share = context.share(Cause.ALLOCATOR)
    return Claim(
        f"GPU memory ran out {retries:,} times, and each time the cache was emptied to make room.",
        [
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use smaller batches with "
            "gradient accumulation."
        ],
        context.where(context.lines(Cause.ALLOCATOR)),
        {
            "allocator_retries": retries,
            "reserved_bytes": settings.reserved_bytes,
            "memory_bytes": settings.memory_bytes,
        },
        {Cause.ALLOCATOR: share} if context.loses_real_time(share) else {},
    )


def check_machine(context: MachineContext) -> Claim | None:
    load = context.load
    if (
        load
        and (load.swap_bytes or 0) > LEAST_SWAP_BYTES
        and load.major_faults_per_s > LEAST_FAULTS_PER_S
    ):
        return Claim(
            f"{(load.swap_bytes or 0) // 2**20:,} MiB of the job is in swap, and it keeps "
            "fetching that back.",
            ["Use fewer loader workers or less prefetching, or ask for more RAM."],
            [],
            {"swap_bytes": load.swap_bytes, "major_faults_per_s": round(load.major_faults_per_s)},
            devices=["cpu"],
        )
    full = [v for v in context.views if v.used_by_job and (v.memory_share or 0) >= AT_THE_LIMIT]
    # Where the allocator's retries could be counted, they have the last word.
    runs = [each.process.run for each in context.accounts if each.process.run]
    if not full or any(run.settings.allocator_retries is not None for run in runs):
        return None
    return Claim(
        f"Memory on {numbered(full)} is at its limit. The allocator may be freeing blocks to go on "
        "or, on Windows and WSL, spilling into RAM at 100% utilisation.",
        [f"Try a smaller batch: if samples a second rise, this was the limit. {CHANGES_LEARNING}"],
        [],
        {"memory_share": round(full[0].memory_share or 0, 3)},
        devices=[view.id for view in full],
    )


RULE = Rule(
    "memory-pressure",
    "making room in memory",
    problem="GPU memory is at its limit, so the allocator keeps emptying its cache to go on.",
    evidence="Three or more allocator retries after warm-up, or out-of-memory events in a trace. "
    "Where retries cannot be counted: the job's GPU is 98% full. Or the job keeps reading itself "
    "back from swap.",
    remedy="Expandable segments, or smaller batches with gradient accumulation.",
    check=check,
    check_machine=check_machine,
)
