import math

from whyidle.model.cause import Cause
from whyidle.rules.common.input_work import slowest_loader
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

# A few more threads than cores is ordinary, and costs little.
THREADS_PER_CORE = 2.5
LEAST_BUSY = 0.8


def check(context: DeviceContext) -> Claim | None:
    load, loader = context.load, slowest_loader(context)
    # A graph runtime has pools for each purpose, whose threads seldom run at the same time.
    if load is None or context.settings.graph_runtime:
        return None
    ranks, workers = len(context.recording.processes), loader.workers if loader else 0
    threads = context.settings.threads or 1
    limit = THREADS_PER_CORE * max(load.usable_cores, 1)
    # Beside other load, even a thread that hardly runs is seen to queue.
    asked = max(ranks * (threads + workers), 0 if load.is_crowded_out else load.active_threads)
    if load.busy_cores + load.others_cores < LEAST_BUSY * load.usable_cores:
        return None  # Threads that mostly sleep queue only when they wake together.
    if asked <= limit or load.waiting_threads < 0.5 * load.usable_cores:
        return None
    if load.active_threads <= 2 * load.usable_cores:
        return None
    cap = max(math.floor(load.usable_cores / ranks), 1)
    advice, fixes, where = [], [], []
    if threads > cap:
        advice.append(f"Cap the threads: OMP_NUM_THREADS={cap}, or torch.set_num_threads({cap}).")
        fixes.append(f"threads={cap}")
        where += context.setting(context.settings.threads_at)
    if loader and workers > cap:
        advice.append(
            f"Try fewer workers: {context.phrase(f'workers={cap}', f'num_workers={cap}')}."
        )
        fixes.append(f"workers={cap}")
        where += context.setting(loader.built_at)
    if not advice:
        advice.append(
            "Cap the threads of the job's other pools, such as OpenCV's or a tokenizer's."
        )
    queued = load.waiting_threads / (load.waiting_threads + load.busy_cores)
    # Threads that take turns still do useful work, so only part of the queueing is a loss.
    slowed = 1 - context.share(Cause.COMPUTE) if context.account.on_gpu else 1
    return Claim(
        f"{load.active_threads} of the job's threads compete for {load.usable_cores:g} cores.",
        [*advice, "Or ask for more cores."],
        where,
        {
            "usable_cores": load.usable_cores,
            "active_threads": load.active_threads,
            "waiting_threads": round(load.waiting_threads, 1),
            "threads": threads,
            "workers": workers,
        },
        # An operator's threads wait for each other, at a cost that the queue does not show.
        estimate=None if threads > limit else 0.5 * queued * slowed,
        fixes=fixes,
    )


RULE = Rule(
    "cpu-oversubscribed",
    "queueing for CPU cores",
    problem="The job runs many more threads than it has cores, and they queue for them.",
    evidence="Over 2.5 threads for each core that affinity and the container's quota allow, and "
    "the job's own threads measured waiting for one. The loss is an estimate, and has no figure "
    "where PyTorch's own threads are too many. It needs a live job.",
    remedy="Cap the threads or the workers, or ask for more cores.",
    check=check,
    outranks=("launch-bound", "python-overhead", "slow-input"),
)
