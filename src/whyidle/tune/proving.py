"""Decides screened trials on new blocks, and keeps the winners."""

import math
from contextlib import suppress

from whyidle.model.tuning import Outcome
from whyidle.tune import caching, proof
from whyidle.tune.evaluation import Evaluation
from whyidle.tune.examination import Baseline, Entry
from whyidle.tune.failure import OutOfTimeError
from whyidle.tune.runner import CrowdedError

MOST_PAIRS = 400
SMALL_GAIN, SMALL_GAIN_PAIRS = 1.1, 16
NARROWING_S = 8.0
UNSETTLED = "there was no time to settle this"
NOT_REPAID = "the run is too short to repay its one-off cost"


class Proving:
    """Times promising trials until each is shown to be faster or not, or its time is up."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation, self._tally = evaluation, evaluation.tally
        self._runner, self._is_real_run = evaluation.tally.runner, evaluation.policy.is_real_run

    def prove(self, entries: list[Entry], allowed_s: float, gives_way: bool = False) -> None:
        """With `gives_way`, other candidates are waiting, so a small gain gets little time."""
        tally, runner = self._tally, self._runner
        undecided, until_s = list(entries), runner.elapsed_s + allowed_s
        chances = {each: proof.chance_for(tally.proofs + n) for n, each in enumerate(entries, 1)}
        tally.proofs += len(entries)
        won_at_s: dict[Entry, float] = {}
        try:
            while undecided:
                self._add_round(undecided)
                for entry in list(undecided):
                    is_small = gives_way and entry.is_switched and self._is_small(entry)
                    is_late = is_small or self._is_late(entry, until_s)
                    outcome = None if entry.is_out else self._decide(entry, chances[entry])
                    if outcome == "faster" and not is_late and self._is_worth_narrowing(entry):
                        waited_s = runner.elapsed_s - won_at_s.setdefault(entry, runner.elapsed_s)
                        if waited_s < NARROWING_S / (4 if gives_way else 1):
                            continue
                    if outcome or is_late or entry.is_out:
                        if outcome == "faster":
                            self._evaluation.is_sound(entry)
                        undecided.remove(entry)
                        self._conclude(entry, outcome)
        except (OutOfTimeError, KeyboardInterrupt):
            for entry in undecided:
                is_checked = entry.is_confirmed if entry.changes_learning else entry.is_checked
                outcome = self._decide(entry, chances[entry]) if is_checked else None
                self._conclude(entry, outcome)
            raise

    def _pairs(self, entry: Entry) -> list[proof.Pair]:
        return self._evaluation.with_pauses(entry, entry.rounds) if entry.rounds else []

    def _add_round(self, undecided: list[Entry]) -> None:
        """Run a round of these trials or, if they take turns, of as many as fit side by side."""
        runner, first = self._runner, undecided[0]
        for each in undecided:
            if each.takes_turns != (not each.is_switched and runner.most_jobs > 1):
                each.takes_turns, each.rounds = not each.takes_turns, []
        chosen = (
            undecided[: int(min(runner.most_jobs - 1, len(undecided)))]
            if first.takes_turns
            else undecided
        )
        if first.design == "starts" or not first.rounds:
            names = ", ".join(" ".join(each.change.labels) for each in chosen)
            which = f": round {len(first.rounds) + 1}" * (first.design == "starts")
            self._tally.on_run(f"proving {names}{which}")
        with suppress(CrowdedError):
            for _ in range(proof.TURNS_IN_A_ROUND if first.takes_turns else 1):
                for entry, pair in self._evaluation.round_of(chosen):
                    entry.rounds.append(pair)

    def _is_worth_narrowing(self, entry: Entry) -> bool:
        if self._is_real_run or not entry.is_switched:
            return False
        gain = proof.gain_of(self._pairs(entry))
        return gain.high > proof.NARROW * gain.speedup

    def _is_small(self, entry: Entry) -> bool:
        if len(entry.rounds) < SMALL_GAIN_PAIRS:
            return False
        return proof.speedup_of(self._pairs(entry)) < SMALL_GAIN

    def _is_late(self, entry: Entry, until_s: float) -> bool:
        if self._runner.elapsed_s <= until_s and len(entry.rounds) < MOST_PAIRS:
            return False
        # Other load can delay a proof, and nothing that waits is likelier to win than this.
        is_well_ahead = (
            entry.rounds and proof.speedup_of(entry.pairs(entry.rounds)) >= proof.GAIN_NOT_TO_MISS
        )
        return not (is_well_ahead and (self._is_real_run or len(entry.rounds) < MOST_PAIRS))

    def _decide(self, entry: Entry, chance: float) -> Outcome | None:
        if not (whole := self._pairs(entry)):
            return None
        is_guess = self._evaluation.candidate.source == "guess"
        if entry.is_switched:
            steady, screening = entry.pairs(entry.rounds), entry.pairs(entry.screening)
            return proof.decide_switched(steady, whole, chance, is_guess, screening)
        plain = [*self._evaluation.with_pauses(entry, entry.screening), *whole]
        best_per_s = max(each.plain_work / each.plain_s for each in plain)
        is_last = is_guess and len(whole) >= proof.LOOKS[3]  # The budget has better uses.
        return proof.decide_apart(whole, entry.design, chance, best_per_s, is_last, entry.luck)

    def _conclude(self, entry: Entry, outcome: Outcome | None) -> None:
        trial, whole = entry.trial, [] if entry.is_out else self._pairs(entry)
        if whole:
            trial.speedup, trial.unit = round(proof.speedup_of(whole), 3), entry.unit
            trial.rate_per_s = sum(p.work for p in whole) / sum(p.seconds for p in whole)
        if not entry.is_out:
            trial.outcome, trial.rounds = outcome or "no-difference", len(whole)
            trial.reason = entry.learns_less or (None if outcome else UNSETTLED)
        if len(whole) >= proof.LOOKS[0]:
            gain = proof.gain_of(whole, entry.design, luck=entry.luck)
            trial.interval = gain.interval
            if outcome == "faster":
                self._declare_win(entry, gain)
        self._tally.on_result(trial)

    def _declare_win(self, entry: Entry, gain: proof.Gain) -> None:
        trial, baseline = entry.trial, self._evaluation.examined.baseline
        total = baseline.gain.times(gain)
        trial.against, trial.proven_at_s = [], round(self._runner.elapsed_s, 1)
        if trial.predicted:
            low, high = (round(each * baseline.gain.speedup, 2) for each in trial.predicted)
            trial.predicted = low, high
        trial.reason = trial.reason or entry.half_recipe
        if caching.fills_first(entry.change) and not self._is_real_run:
            # The first evaluation fills it too.
            with_pauses = self._tally.step_s / self._tally.examined[0].rhythm.step_s
            trial.one_off_s = caching.first_epoch_s(entry) * with_pauses or None
        has_own_cost = bool(trial.one_off_s)
        if one_off_s := sum(each.one_off_s or 0 for each in (trial, baseline.trial) if each):
            trial.one_off_s = round(one_off_s, 1)
        self._tally.state_gain(trial, total)
        so_far = (baseline.trial.run_speedup if baseline.trial else None) or 1
        if has_own_cost and (trial.run_speedup or math.inf) < proof.LEAST_GAIN * so_far:
            trial.reason = NOT_REPAID
        if trial.reason is None:
            rule = self._evaluation.candidate.rule
            self._tally.winners.append(
                Baseline(entry.setup, trial.risk, total, entry, baseline, rule)
            )
