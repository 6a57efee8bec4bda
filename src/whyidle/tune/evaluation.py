"""Tries changes against one way of running the job: screens each, then proves the hopeful."""

import functools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Block, Setup
from whyidle.model.tuning import Outcome, Trial, riskiest
from whyidle.tune import caching, proof
from whyidle.tune.blocks import calls_in_a_turn
from whyidle.tune.checks import Checks
from whyidle.tune.examination import Baseline, Entry, Examination
from whyidle.tune.failure import JobError, OutOfTimeError
from whyidle.tune.learning import Learning
from whyidle.tune.measurement import Measurement
from whyidle.tune.pauses import with_pauses
from whyidle.tune.policy import Policy
from whyidle.tune.runner import TOO_SHORT, CrowdedError, Runner, UnswitchableError

SCREENING_ROUNDS, SCREENING_S = 2, 3.0
# A screening is enough to call a trial slower only if it is this far behind.
CLEARLY_SLOWER = 0.75
FAR_SLOWER = 2
LEAST_ONE_OFF_S = 1.0
MOST_PAIRS = 400
SMALL_GAIN, SMALL_GAIN_PAIRS = 1.1, 16
MOST_ATTEMPTS = 4
NARROWING_S = 8.0
SCREENED = "screened only"
NEEDS_A_START = "it cannot be switched in a running job; whyidle tune can try it"
UNSETTLED = "there was no time to settle this"


@dataclass
class Tally:
    """What all the comparisons of a tuning share."""

    runner: Runner
    on_run: Callable[[str], None]
    on_result: Callable[[Trial | None], None]
    trials: list[Trial] = field(default_factory=list)
    winners: list[Baseline] = field(default_factory=list)
    examined: list[Examination] = field(default_factory=list)
    proofs: int = 0
    shuffler: random.Random = field(default_factory=random.SystemRandom)

    @property
    def run_s(self) -> float:
        """How long the plain job trains for. It is infinite where that is not known."""
        first = self.examined[0]
        steps = self.runner.terms.length.steps or self.runner.calls_in_a_start(first.baseline.setup)
        return steps * first.rhythm.step_s if steps > 0 else math.inf

    @functools.cached_property
    def learning(self) -> Learning:
        return Learning(self.runner, self.examined, self.on_run)


@dataclass
class Evaluation:
    tally: Tally
    policy: Policy
    examined: Examination
    checks: Checks
    candidate: Candidate
    _plain: Measurement | None = None

    def screen(self, change: Setup) -> Entry:
        tally, baseline = self.tally, self.examined.baseline
        setup = baseline.setup.plus(change)
        # Only the checks can show that it is exact.
        risk = riskiest("numerics", baseline.risk, *(FIXES[n].least_risk for n in change.fixes))
        trial = Trial(setup.labels, risk, "no-difference", against=baseline.setup.labels)
        trial.predicted = self.candidate.predicted
        for name in ("learns_as_well", "loss", "plain_loss", "run_share", "update_ratio"):
            setattr(trial, name, getattr(baseline.trial, name, None))
        entry = Entry(change, setup, trial, tally.runner.can_switch(change))
        tally.on_run(f"trying {' '.join(change.labels)}")
        with self._blaming([entry]):
            try:
                (self._screen_switched if entry.is_switched else self._screen_started)(entry)
            except UnswitchableError:
                entry.is_switched, entry.screening = False, []
                self._screen_started(entry)
        tally.trials.append(trial)
        if not entry.is_switched:
            self.check(entry)
        self.restate(entry)
        return entry

    def _screen_switched(self, entry: Entry) -> None:
        runner = self.tally.runner
        settle_calls = self.examined.rhythm.settle_calls
        first = Block(settle_calls, 2 * settle_calls, begins_comparison=True)
        entry.latest = runner.run(entry.setup, first)
        if caching.is_cache(entry) and not (self.policy.is_real_run or entry.latest.obstacles):
            runner.run(entry.setup, Block(caching.filling_calls(entry.latest), 1))
        if entry.latest.one_off_s >= LEAST_ONE_OFF_S + entry.latest.result.restart_ns / 1e9:
            entry.trial.one_off_s = round(entry.latest.one_off_s, 1)
        if not any(fix.gave_up for fix in entry.latest.result.fixes):
            self.race([entry], SCREENING_ROUNDS, SCREENING_S)
            # Other load or a few odd batches can do that, and this fix has a reason behind it.
            if self.candidate.source != "guess" and 0 < entry.ratio < CLEARLY_SLOWER:
                self.race([entry], 3 * SCREENING_ROUNDS, 2 * SCREENING_S)
        self._read_back(entry)

    def _screen_started(self, entry: Entry) -> None:
        if self.policy.is_real_run:
            entry.drop("rejected", NEEDS_A_START)
            return
        plain = self.checks.plain_starts()[0]
        entry.latest = self.checks.start(entry.setup)
        entry.screening = [(plain, entry.latest)]
        one_off_s = entry.latest.one_off_s - plain.one_off_s
        if one_off_s >= max(LEAST_ONE_OFF_S, plain.one_off_s / 2):
            entry.trial.one_off_s = round(one_off_s, 1)
        self._read_back(entry)

    def _read_back(self, entry: Entry) -> None:
        assert entry.latest is not None and self.tally.runner.job is not None
        earlier = self.examined.baseline.entry
        lines = {name: at for name, at in self.tally.runner.job.lines_of_fixes().items() if at}
        entry.lines = (earlier.lines if earlier else {}) | lines
        for name in entry.change.fixes.keys() & entry.latest.obstacles.keys():
            entry.drop("rejected", entry.latest.obstacles[name])
        if not entry.is_out and (reason := self.tally.runner.why_given_up(entry.setup)):
            entry.drop("rejected", reason)

    def restate(self, entry: Entry) -> None:
        """Report a trial as its screening stands."""
        trial = entry.trial
        if not entry.is_out:
            speedup = proof.speedup_of(self.with_pauses(entry, entry.screening))
            trial.outcome = "slower" if speedup < CLEARLY_SLOWER else "no-difference"
            trial.speedup, trial.unit = round(speedup, 3), entry.unit
            trial.rate_per_s = entry.screening[-1][1].rate_per_s(entry.unit)
            trial.reason = entry.learns_less or SCREENED
        self.tally.on_result(trial)

    def check(self, entry: Entry) -> bool:
        """Run a trial's checks, once. Return whether it has passed them."""
        if not (entry.is_checked or entry.is_out):
            with self._blaming([entry]):
                if reason := self.checks.objection(entry):
                    entry.drop("rejected", reason)
            if reason := self.tally.runner.why_given_up(entry.setup):
                entry.drop("rejected", reason)
            entry.is_checked = True
        return not entry.is_out

    def learns(self, entry: Entry, confirms: bool = True) -> bool:
        """Complete a trial's recipe, and return whether it then learns as well as the plain job."""
        learning = self.tally.learning
        with self._blaming([entry]):
            learning.prepare(self.examined.baseline, [entry])
            (learning.confirm if confirms else learning.judge)(entry)
        if entry.is_out or entry.learns_less:
            self.restate(entry)
            return False
        return True

    def is_sound(self, entry: Entry) -> bool:
        """Return whether a trial passes its checks and, on other batches, learns as well."""
        was_out = entry.is_out
        if not self.check(entry):
            if not was_out:
                self.restate(entry)
            return False
        return not entry.changes_learning or (entry.learns_less is None and self.learns(entry))

    @contextmanager
    def _blaming(self, running: list[Entry]) -> Iterator[None]:
        """Fail the latest trial if the job breaks, even after its fix has been switched off."""
        try:
            yield
        except JobError as error:
            running[0].drop("failed", error.reason)

    def race(self, entries: list[Entry], rounds: int, allowed_s: float) -> None:
        """Screen for a round or more, side by side where the job lasts long enough."""
        runner = self.tally.runner
        lasts, until_s = (
            runner.calls_in_a_start(entries[0].setup) == math.inf,
            runner.elapsed_s + allowed_s,
        )
        for _ in range(rounds):
            for some in [entries] if lasts else [[each] for each in entries]:
                for entry, pair in self.round_of(some):
                    entry.screening.append(pair)
            if runner.elapsed_s > until_s:
                break

    def round_of(self, entries: list[Entry]) -> list[tuple[Entry, tuple[Measurement, Measurement]]]:
        """Run a block of each trial and one without any, in random order. Return the pairs."""
        for attempt in range(MOST_ATTEMPTS):
            if not (entries := [each for each in entries if not each.is_out]):
                return []
            if attempt > 1:  # The job keeps ending between the blocks.
                self.tally.runner.close()
            arms: list[Entry | None] = [None, *entries]
            self.tally.shuffler.shuffle(arms)
            blocks, running, design = {}, entries[:1], entries[0].design
            # Every block is sized before any has run, so that its place cannot affect its length.
            orders = {arm: self._block(arm, entries) for arm in arms}
            with self._blaming(running):
                for arm in arms:
                    running[0] = arm or running[0]
                    blocks[arm] = self._run(arm, orders[arm], design)
                if design != "switched" or len({each.start for each in blocks.values()}) == 1:
                    return [(each, (blocks[None], blocks[each])) for each in entries]
        for entry in entries:
            entry.drop("failed", entry.trial.reason if entry.is_out else TOO_SHORT)
        return []

    def _block(self, arm: Entry | None, entries: list[Entry]) -> Block:
        rhythm, plain = self.examined.rhythm, self._plain or self.examined.diagnosis
        if entries[0].is_switched:
            latest = [(arm and arm.latest) or plain, plain, *(each.latest for each in entries)]
            known = [each for each in latest if each]
            block = rhythm.switched(known)
            # In a real run, each step of a far slower arm is the user's loss.
            if self.policy.is_real_run and known[0].call_s > FAR_SLOWER * min(
                n.call_s for n in known
            ):
                return replace(block, settle_calls=1, least_s=block.least_s / 2)
            return block
        if entries[0].takes_turns:
            own = [(arm and arm.latest) or plain]
            if arm is None or _has_same_steps(arm):  # They then meet their pauses as often.
                own = [plain, *(n.latest for n in entries if n.latest and _has_same_steps(n))]
            return Block(0, calls_in_a_turn(own), takes_turns=True)
        block = rhythm.started(self.tally.runner.start_s)
        if arm is not None and not _has_same_steps(arm):
            return block
        # The very same steps, which meet the same pauses.
        calls = entries[0].screening[0][0].result.timed.calls
        return replace(block, timed_calls=calls, least_s=0)

    def _run(self, arm: Entry | None, block: Block, design: proof.Design) -> Measurement:
        runner, setup = self.tally.runner, (arm or self.examined.baseline).setup
        if design == "starts":
            result = runner.start(setup, block)
        else:
            result = runner.run(setup, block, applied=design == "turns")
        if arm is None:
            self._plain = result
        else:
            arm.latest = result
            if reason := runner.why_given_up(arm.setup):
                arm.drop("rejected", reason)
        return result

    def with_pauses(
        self, entry: Entry, blocks: list[tuple[Measurement, Measurement]]
    ) -> list[proof.Pair]:
        has_own_pauses = not entry.is_switched and _has_same_steps(entry) and blocks is entry.rounds
        first = self.tally.examined[0].diagnosis
        pairs = with_pauses(entry, blocks, self.tally.runner.totals, first, has_own_pauses)
        pairs = caching.for_all_examples(entry, pairs)
        is_of_turns = entry.takes_turns and blocks is entry.rounds
        return proof.in_rounds(pairs, proof.TURNS_IN_A_ROUND) if is_of_turns else pairs

    def _add_round(self, undecided: list[Entry]) -> None:
        """Run a round of these trials or, if they take turns, of as many as fit side by side."""
        runner, first = self.tally.runner, undecided[0]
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
            self.tally.on_run(f"proving {names}{which}")
        with suppress(CrowdedError):
            for _ in range(proof.TURNS_IN_A_ROUND if first.takes_turns else 1):
                for entry, pair in self.round_of(chosen):
                    entry.rounds.append(pair)

    def prove(self, entries: list[Entry], allowed_s: float, gives_way: bool = False) -> None:
        """Decide these trials on new blocks. The screening, which chose them, does not count.

        With `gives_way`, other candidates are waiting, so a small gain gets little time.
        """
        tally, runner = self.tally, self.tally.runner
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
                    may_narrow = entry.is_switched and not (is_late or self.policy.is_real_run)
                    if outcome == "faster" and may_narrow:
                        waited_s = runner.elapsed_s - won_at_s.setdefault(entry, runner.elapsed_s)
                        gain = proof.gain_of(self.with_pauses(entry, entry.rounds))
                        if gain.high > proof.NARROW * gain.speedup and waited_s < NARROWING_S:
                            continue
                    if outcome or is_late or entry.is_out:
                        if outcome == "faster":
                            self.is_sound(entry)
                        undecided.remove(entry)
                        self._conclude(entry, outcome)
        except (OutOfTimeError, KeyboardInterrupt):
            for entry in undecided:
                is_checked = entry.is_confirmed if entry.changes_learning else entry.is_checked
                outcome = self._decide(entry, chances[entry]) if is_checked else None
                self._conclude(entry, outcome)
            raise

    def _is_small(self, entry: Entry) -> bool:
        if len(entry.rounds) < SMALL_GAIN_PAIRS:
            return False
        return proof.speedup_of(entry.pairs(entry.rounds)) < SMALL_GAIN

    def _is_late(self, entry: Entry, until_s: float) -> bool:
        if self.tally.runner.elapsed_s <= until_s and len(entry.rounds) < MOST_PAIRS:
            return False
        # Other load can delay a proof. In a real run, a fix that is well ahead gains on trial too.
        gains = (
            entry.rounds and proof.speedup_of(entry.pairs(entry.rounds)) >= proof.GAIN_NOT_TO_MISS
        )
        return not (self.policy.is_real_run and gains)

    def _decide(self, entry: Entry, chance: float) -> Outcome | None:
        whole = self.with_pauses(entry, entry.rounds) if entry.rounds else []
        if not whole:
            return None
        is_guess = self.candidate.source == "guess"
        if entry.is_switched:
            return proof.decide_switched(entry.pairs(entry.rounds), whole, chance, is_guess)
        plain = [*self.with_pauses(entry, entry.screening), *whole]
        best_per_s = max(each.plain_work / each.plain_s for each in plain)
        is_last = is_guess and len(whole) >= proof.LOOKS[3]  # The budget has better uses.
        return proof.decide_apart(whole, entry.design, chance, best_per_s, is_last, entry.luck)

    def _conclude(self, entry: Entry, outcome: Outcome | None) -> None:
        trial, baseline, whole = entry.trial, self.examined.baseline, []
        if entry.rounds and not entry.is_out:
            whole = self.with_pauses(entry, entry.rounds)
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
                self._declare_win(entry, baseline.gain.times(gain))
        self.tally.on_result(trial)

    def _declare_win(self, entry: Entry, total: proof.Gain) -> None:
        trial, baseline = entry.trial, self.examined.baseline
        trial.speedup, trial.interval, trial.against = round(total.speedup, 3), total.interval, []
        trial.proven_at_s = round(self.tally.runner.elapsed_s, 1)
        if trial.predicted:
            low, high = (round(each * baseline.gain.speedup, 2) for each in trial.predicted)
            trial.predicted = low, high
        trial.reason = trial.reason or entry.half_recipe
        if caching.is_cache(entry) and not self.policy.is_real_run:
            trial.one_off_s = caching.first_epoch_s(entry, total.speedup / baseline.gain.speedup)
        has_own_cost = bool(trial.one_off_s)
        if one_off_s := sum(each.one_off_s or 0 for each in (trial, baseline.trial) if each):
            trial.one_off_s = round(one_off_s, 1)
            trial.payback_steps = math.ceil(one_off_s / (entry.step_s * (total.speedup - 1)))
        trial.run_speedup = self.run_speedup(trial)
        so_far = (baseline.trial.run_speedup if baseline.trial else None) or 1
        if has_own_cost and (trial.run_speedup or math.inf) < proof.LEAST_GAIN * so_far:
            trial.reason = "the run is too short to repay its one-off cost"
        if trial.reason is None:
            self.tally.winners.append(
                Baseline(entry.setup, trial.risk, total, entry, baseline, self.candidate.rule)
            )

    def run_speedup(self, trial: Trial) -> float | None:
        """Return the gain over the user's whole run, where its length is known."""
        run_s = self.tally.run_s
        if not trial.speedup or run_s == math.inf:
            return None
        return round(run_s / (run_s / trial.speedup + (trial.one_off_s or 0)), 3)


def _has_same_steps(entry: Entry) -> bool:
    plain, own = entry.screening[0]
    return entry.same_batches and math.isclose(
        plain.work.steps / plain.result.timed.calls, own.work.steps / own.result.timed.calls
    )
