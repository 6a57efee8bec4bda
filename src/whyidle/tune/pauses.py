"""Adds evaluation and saves to blocks that are too short to meet their share of them."""

from whyidle.fixes import FIXES
from whyidle.model.trial import Totals
from whyidle.tune.examination import Baseline, Entry
from whyidle.tune.measurement import Measurement
from whyidle.tune.proof import Gain, Pair, gain_of


def with_pauses(
    entry: Entry,
    blocks: list[tuple[Measurement, Measurement]],
    seen: Totals,
    first: Measurement,
    has_own_pauses: bool,
) -> list[Pair]:
    """Return the pairs with pauses, as frequent as in all that was `seen`, per `first` step's work.

    With `has_own_pauses`, both arms ran the same steps, and each keeps what it met there.
    """
    pairs = entry.pairs(blocks)
    if has_own_pauses:
        return [
            pair._replace(
                plain_s=pair.plain_s + plain.paused_s, seconds=pair.seconds + own.paused_s
            )
            for pair, (plain, own) in zip(pairs, blocks, strict=True)
        ]
    work = max(seen.steps, 1) * (first.per_step(entry.unit) or 1)
    lengths_ns = [seen.evaluation_ns / max(seen.evaluation_count, 1)] * 2
    if any(FIXES[name].reaches_evaluation for name in entry.change.fixes):
        arms = zip(*entry.screening, *entry.rounds, strict=True)
        totals = [Totals().plus(*(block.result.whole for block in arm)) for arm in arms]
        if all(each.evaluation_count for each in totals):
            lengths_ns = [each.evaluation_ns / each.evaluation_count for each in totals]
    plain_s, own_s = (
        (seen.checkpoint_ns + seen.evaluation_count * each) / 1e9 / work for each in lengths_ns
    )
    return [
        Pair(p.plain_work, p.plain_s + plain_s * p.plain_work, p.work, p.seconds + own_s * p.work)
        for p in pairs
    ]


def gain_with_pauses(winner: Baseline | None, seen: Totals, first: Measurement) -> Gain:
    """Work out a winner's gain over the plain job again, for other pauses than its proofs had."""
    if winner is None or winner.entry is None:
        return Gain()
    pairs = with_pauses(winner.entry, winner.entry.rounds, seen, first, has_own_pauses=False)
    return gain_with_pauses(winner.parent, seen, first).times(gain_of(pairs))
