from whyidle.model.cause import Cause
from whyidle.rules.rule import Case, Claim, Rule

# The last reduction of a step has nothing left to overlap with.
LEAST_SHARE = 0.10


def check(case: Case) -> Claim | None:
    shares = {
        peer.process.rank: peer.ledger.share(Cause.COMMUNICATION)
        for peer in case.peers
        if peer.ledger and peer.profiled
    }
    if not shares:
        return None
    # What one rank spends beyond the least of them is waiting for a peer, not transfer.
    latest, share = min(shares.items(), key=lambda item: item[1])
    if max(shares.values()) - share >= LEAST_SHARE:
        case.notes.append(
            f"Rank {latest} spends {share:.0%} of its time in collectives, and others up to "
            f"{max(shares.values()):.0%}. They may be waiting for it."
        )
    if share < LEAST_SHARE:
        return None
    message = "Collectives run with no computing beside them."
    if len(shares) == 1:
        message += " One rank's trace cannot rule out a straggler: this may be waiting for a peer."
    advice = ["Give each rank more work between reductions: accumulate gradients under no_sync()."]
    if not case.is_torch:
        advice = ["Give each device more work between reductions: a larger batch, or accumulation."]
    operators = case.account.operators
    if operators and operators.steps and (operators.backward_passes or 0) > operators.steps:
        advice = ["Run all but the last backward pass of a step under no_sync()."]
    return Claim(
        message,
        advice,
        case.where(case.lines(Cause.COMMUNICATION)),
        {"ranks_seen": len(shares)},
        {Cause.COMMUNICATION: share},
    )


RULE = Rule(
    "exposed-communication",
    "communicating between ranks",
    problem="Collectives are not overlapped with computing. Utilisation counts them as work.",
    evidence="At least 10% of the step in collectives alone, on every rank seen. One rank's trace "
    "cannot tell transfer from waiting for a straggler.",
    remedy="Accumulate gradients without syncing, or give each rank more work.",
    check=check,
)
