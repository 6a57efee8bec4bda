"""Adds evaluation and saves to blocks that are too short to meet their share of them."""

import statistics
from collections import defaultdict

from msgspec.structs import replace

from whyidle.fixes import FIXES
from whyidle.model.plan import Setup
from whyidle.model.trial import BlockResult, Totals
from whyidle.tune import caching
from whyidle.tune.examination import Baseline, Entry
from whyidle.tune.measurement import Measurement
from whyidle.tune.proof import Gain, Pair, gain_of

FEWEST_EVALUATIONS = 2  # Without a fix, before it is credited: the first may be slow to warm up.


class Pauses:
    """How often a job has evaluated and saved, and how long it evaluates with each set of fixes."""

    def __init__(self, seen: Totals | None = None) -> None:
        self._seen = seen or Totals()
        self._evaluations_ns: dict[frozenset[str], list[float]] = defaultdict(list)

    def add(self, setup: Setup, result: BlockResult, update_ratio: float) -> None:
        whole = result.whole
        if whole.evaluation_count:
            self._evaluations_ns[_key(setup)].append(whole.evaluation_ns / whole.evaluation_count)
        if not result.cuts_epochs:
            # With larger batches from the start, a job meets its pauses after fewer steps.
            self._seen = self._seen.plus(replace(whole, steps=round(whole.steps * update_ratio)))

    def evaluations_with(self, setup: Setup) -> int:
        return len(self._evaluations_ns[_key(setup)])

    def evaluation_ns(self, *setups: Setup) -> float:
        """Return an evaluation's length with the first of these setups that has met one."""
        known = [*(self._evaluations_ns[_key(n)] for n in setups), *self._evaluations_ns.values()]
        # The first one warms up, or fills a cache.
        return statistics.median_low(next(filter(None, known), [0]))

    def step_s(self, setup: Setup, first: Measurement, otherwise: Setup | None = None) -> float:
        """Return the pauses' time for each step of the plain job, whose diagnosis is `first`."""
        seen, steps = self._seen, max(self._seen.steps, 1)
        # Starts that were ended in mid-epoch would make the pauses at its end seem rarer.
        if first.epoch_steps and 0 < seen.epoch_count >= seen.evaluation_count:
            steps = min(steps, seen.epoch_count * first.epoch_steps)
        evaluation_ns = self.evaluation_ns(setup, otherwise or setup)
        return (seen.checkpoint_ns + seen.evaluation_count * evaluation_ns) / 1e9 / steps


def _key(setup: Setup) -> frozenset[str]:
    reaching = {n: value for n, value in setup.fixes.items() if FIXES[n].reaches_evaluation}
    return frozenset(Setup(reaching).labels)


def with_pauses(
    entry: Entry,
    blocks: list[tuple[Measurement, Measurement]],
    seen: Pauses,
    first: Measurement,
    has_own_pauses: bool = False,
) -> list[Pair]:
    """Return the pairs with pauses, as frequent as in all that was `seen`, per `first` step's work.

    With `has_own_pauses`, both arms ran the same steps, and each keeps what it met there.
    """
    pairs = caching.for_all_examples(entry, entry.pairs(blocks))
    if entry.spans_pauses:
        return pairs
    if has_own_pauses:
        return [
            pair._replace(
                plain_s=pair.plain_s + plain.paused_s, seconds=pair.seconds + own.paused_s
            )
            for pair, (plain, own) in zip(pairs, blocks, strict=True)
        ]
    plain_s, own_s = (
        seen.step_s(one, first, other) / (first.per_step(entry.unit) or 1)
        for one, other in ((entry.against, entry.setup), (entry.setup, entry.against))
    )
    if seen.evaluations_with(entry.against) < FEWEST_EVALUATIONS:
        own_s = max(own_s, plain_s)
    return [
        Pair(p.plain_work, p.plain_s + plain_s * p.plain_work, p.work, p.seconds + own_s * p.work)
        for p in pairs
    ]


def gain_with_pauses(winner: Baseline | None, seen: Pauses, first: Measurement) -> Gain:
    """Work out a winner's gain over the plain job again, for other pauses than its proofs had."""
    if winner is None or winner.entry is None:
        return Gain()
    entry = winner.against_plain or winner.entry
    if not entry.is_switched:  # Its jobs met their own pauses.
        return winner.gain
    gain = gain_of(with_pauses(entry, entry.rounds, seen, first))
    return (
        gain if winner.against_plain else gain_with_pauses(winner.parent, seen, first).times(gain)
    )
