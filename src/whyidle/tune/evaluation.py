"""Tries changes against one way of running the job: screens and checks each."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Block, Setup
from whyidle.model.tuning import SCREENED, Trial, riskiest
from whyidle.tune import caching, proof
from whyidle.tune.blocks import calls_in_a_turn
from whyidle.tune.checks import Checks
from whyidle.tune.examination import Entry, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.measurement import Measurement
from whyidle.tune.pauses import with_pauses
from whyidle.tune.policy import Policy
from whyidle.tune.runner import TOO_SHORT, UnswitchableError
from whyidle.tune.tally import Tally

SCREENING_ROUNDS, SCREENING_S = 2, 3.0
# A screening is enough to call a trial slower only if it is this far behind.
CLEARLY_SLOWER = 0.75
FAR_SLOWER = 2
LEAST_ONE_OFF_S = 1.0
MOST_ATTEMPTS = 4
NEEDS_A_START = "it cannot be switched in a running job; whyidle tune can try it"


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
        entry = Entry(change, setup, trial, tally.runner.can_switch(change), baseline.setup)
        reaches_pauses = all(FIXES[name].reaches_evaluation for name in change.fixes)
        entry.spans_pauses = (
            entry.is_switched and reaches_pauses and self.examined.rhythm.pause_calls > 0
        )
        tally.on_run(f"trying {' '.join(change.labels)}")
        with self._blaming([entry]):
            try:
                (self._screen_switched if entry.is_switched else self._screen_started)(entry)
            except UnswitchableError:
                entry.is_switched, entry.spans_pauses, entry.screening = False, False, []
                self._screen_started(entry)
        tally.trials[:] = [each for each in tally.trials if not _is_redone(each, trial)] + [trial]
        if not entry.is_switched:
            self.check(entry)
        self.restate(entry)
        return entry

    def _screen_switched(self, entry: Entry) -> None:
        runner = self.tally.runner
        settle_calls = self.examined.rhythm.settle_calls
        first = Block(settle_calls, 2 * settle_calls, begins_comparison=True)
        if caching.fills_first(entry.change) and not self.policy.is_real_run:
            runner.filling_calls = caching.filling_calls(self.examined.diagnosis)
        entry.latest = runner.run(entry.setup, first)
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
            block = rhythm.switched(known, entries[0].spans_pauses)
            if caching.fills_first(entries[0].change) and (ahead := caching.calls_ahead(plain)):
                timed_calls = block.timed_calls * math.ceil(2 * ahead / block.timed_calls)
                settle_calls = ahead + 1 if arm else caching.draining_calls(self.examined.diagnosis)
                return replace(block, settle_calls=settle_calls, timed_calls=timed_calls)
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
        pairs = with_pauses(entry, blocks, self.tally.runner.pauses, first, has_own_pauses)
        is_of_turns = entry.takes_turns and blocks is entry.rounds
        return proof.in_rounds(pairs, proof.TURNS_IN_A_ROUND) if is_of_turns else pairs


def _is_redone(earlier: Trial, trial: Trial) -> bool:
    is_same = (earlier.fixes, earlier.against) == (trial.fixes, trial.against)
    return is_same and earlier.outcome == "no-difference"


def _has_same_steps(entry: Entry) -> bool:
    plain, own = entry.screening[0]
    return entry.same_batches and math.isclose(
        plain.work.steps / plain.result.timed.calls, own.work.steps / own.result.timed.calls
    )
