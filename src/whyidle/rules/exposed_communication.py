from whyidle.model.cause import Cause
from whyidle.rules.common.rule import CHANGES_LEARNING, Claim, Group, Peer, Rule

# The last reduction of a step has nothing left to overlap with.
LEAST_SHARE = 0.10


def check(group: Group) -> list[tuple[Peer, Claim]]:
    peers = [each for each in group.peers if each.account.profiled]
    if not peers:
        return []
    shares = [each.share(Cause.COMMUNICATION) for each in peers]
    # What a rank spends beyond the least of them is waiting for a peer, not transfer.
    share = min(shares)
    if group.lateness is not None and len(peers) == len(group.peers):
        waits = group.lateness.waiting_ns / [each.step_ns for each in peers]
        share = min(share, float((shares - waits).mean()))
    if share < LEAST_SHARE:
        return []
    ranks, first = len({each.account.process.rank for each in peers}), peers[0]
    message = "Collectives do not overlap with computing."
    if len(peers) == 1:
        message += " One rank's trace cannot rule out a straggler: this may be waiting for a peer."
    advice = "Give each rank more work between reductions: accumulate gradients under no_sync()."
    if not first.is_eager:
        advice = "Give each device more work between reductions: a larger batch, or accumulation."
    advice += f" {CHANGES_LEARNING}"
    if first.is_eager and first.accumulates:
        advice = "Run all but the last backward pass of a step under no_sync()."
    where = first.places.get(Cause.COMMUNICATION, [])
    claim = Claim(message, [advice], where, {"ranks_seen": ranks}, {Cause.COMMUNICATION: share})
    return [(each, claim) for each in peers]


RULE = Rule(
    "exposed-communication",
    "communicating between ranks",
    problem="Collectives are not overlapped with computing. Utilisation counts them as work.",
    evidence="At least 10% of the step in collectives alone, on every rank seen. One rank's trace "
    "cannot tell transfer from waiting for a straggler.",
    remedy="Accumulate gradients without syncing, or give each rank more work.",
    check_ranks=check,
)
