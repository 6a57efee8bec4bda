from whyidle.account.lockstep import NOT_OWN
from whyidle.model.cause import Cause
from whyidle.rules.common.rule import (
    CHANGES_LEARNING,
    LEAST_CPU_SHARE,
    LEAST_SHARE,
    Claim,
    Group,
    Peer,
    Rule,
)

# Two processes that do the same arithmetic on a shared machine can differ by this much.
LEAST_COMPUTING_SHARE = {True: 0.10, False: 0.25}  # On a GPU, and on a CPU.
LEAST_UNEVENNESS = 0.10
FIXED_BLAME = 0.75
LEAST_EXPLAINED = 0.25  # Of the waiting, by the cause that is named.
MOST_NAMED = 4
STEP_WORK = (Cause.COMPUTE, Cause.DISPATCH)
DOING = {
    Cause.INPUT: (
        "waits for its data",
        "Speed up that rank's input, or share the data out evenly.",
    ),
    Cause.GC: ("collects garbage", "Call gc.freeze(), or collect on every rank at the same step."),
    Cause.CHECKPOINT: ("saves", "Save less often, or in the background."),
    Cause.EVALUATION: ("evaluates", "Share the evaluation out among the ranks."),
    Cause.LOGGING: ("logs", "Log less often, or in the background."),
    Cause.COMPILE: ("compiles", "Give the model fewer shapes."),
    Cause.PYTHON: ("runs Python", "Take that work out of the step, or share it out."),
    Cause.SYNC: ("waits for its own GPU", "Read values from the GPU less often."),
    Cause.ALLOCATOR: ("allocates memory", "Keep the allocator's cache."),
    Cause.COPY: ("copies", "Pin that rank's memory, and check its link to the GPU."),
    Cause.DISPATCH: (
        "starts its operators more slowly",
        "Look in top for other work on that rank's cores.",
    ),
    Cause.COMPUTE: (
        "computes for longer",
        "Check its batches' sizes, and whether its device is slower or shared.",
    ),
}
UNEVEN = (
    "has the largest batch",
    "Give each rank the same work in a step, as whyidle.feed.TokenBatchSampler does. "
    + CHANGES_LEARNING,
)


def check(group: Group) -> list[tuple[Peer, Claim]]:
    late, peers = group.lateness, group.peers
    if late is None or not late.caused_ns:
        return []
    on_gpu, span_ns = peers[0].account.on_gpu, max(each.step_ns for each in peers)
    cause = max(late.caused_ns, key=lambda each: late.caused_ns[each].sum())
    has_uneven_batches = (late.unevenness or 0) >= LEAST_UNEVENNESS
    blame = sum(late.caused_ns.values(), 0 * late.waiting_ns)
    if cause in STEP_WORK and has_uneven_batches and late.extra_work is not None:
        blame = late.extra_work  # In the window's few steps, one rank may draw the large ones.
    worst = int(blame.argmax())
    is_fixed = blame[worst] >= FIXED_BLAME * blame.sum()
    if is_fixed:
        waiting_ns = late.waiting_ns.sum() / (len(peers) - 1)
        cause = _own_cause(peers, worst, float(waiting_ns) / span_ns)
    else:
        worst, waiting_ns = int(late.caused_ns[cause].argmax()), late.waiting_ns.mean()
    share = min(float(waiting_ns) / span_ns, 1)
    is_uneven = cause in STEP_WORK and has_uneven_batches
    is_plain = cause in STEP_WORK and not is_uneven
    least = (
        LEAST_COMPUTING_SHARE[on_gpu] if is_plain else LEAST_SHARE if on_gpu else LEAST_CPU_SHARE
    )
    if share < least or (
        is_plain and not on_gpu and not (is_fixed and _works_more(peers, worst, share))
    ):
        return []
    doing, advice = UNEVEN if is_uneven else DOING[cause]
    often = [n for n in blame.argsort()[::-1].tolist() if blame[n] >= blame.max() / 2]
    blamed = [
        peers[each]
        for each in ([worst] if is_fixed else [worst, *(n for n in often if n != worst)])
    ]
    ranks = sorted(each.account.process.rank for each in blamed)
    named = ", ".join(map(str, ranks[:MOST_NAMED])) + " and others" * (len(ranks) > MOST_NAMED)
    message = (
        f"Rank {named} reaches the collectives last, because it {doing}."
        if is_fixed
        else f"The late rank changes, among {named}: it is whichever {doing}."
    )
    claim = Claim(
        f"{message} The others wait, which nvidia-smi counts as busy.",
        [advice],
        blamed[0].places.get(Cause.COMPUTE if is_uneven else cause, []),
        {
            "late_rank": ranks[0] if is_fixed else None,
            "cause": "uneven-batches" if is_uneven else cause.label,
            "waiting_ms": round(float(waiting_ns) / 1e6, 3),
        },
        {Cause.COMMUNICATION: share},
        fixes=["gc=freeze"] * (cause == Cause.GC),
    )
    return [(each, claim) for each in blamed]


def _works_more(peers: list[Peer], late: int, share: float) -> bool:
    """Over the whole run. In the window's few steps it may only have lost its core to another."""
    running = [each.account.pace.running_share if each.account.pace else None for each in peers]
    known = [each for each in running if each is not None]
    return len(known) < len(peers) or known[late] - min(known) >= 0.7 * share


def _own_cause(peers: list[Peer], late: int, waiting_share: float) -> Cause:
    def excess(cause: Cause) -> float:
        shares = [each.share(cause) for each in peers]
        return shares.pop(late) - sum(shares) / len(shares)

    cause = max((each for each in Cause if each not in NOT_OWN), key=excess)
    return cause if excess(cause) >= LEAST_EXPLAINED * waiting_share else Cause.COMPUTE


RULE = Rule(
    "straggler",
    "waiting for a late rank",
    problem="One rank reaches a collective late, so the others wait in it, and look busy.",
    evidence="The same collective takes longer on the others, or hooks show one rank held up for "
    "longer in the same steps. The late rank may be the same one, or change from step to step.",
    remedy="That rank's own cause, which the finding names.",
    check_ranks=check,
    outranks=(
        "slow-input",
        "slow-storage",
        "worker-restart",
        "python-overhead",
        "forced-gc",
        "logging-stall",
        "checkpoint-stall",
        "evaluation-stall",
        "recompilation",
        "per-sample-loop",
    ),
)
