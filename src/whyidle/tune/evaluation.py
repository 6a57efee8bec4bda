"""Tries changes against one way of running the job: screens each once, then proves the hopeful."""

import contextlib
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from whyidle.fixes import FIXES
from whyidle.model.plan import Setup, TimedSteps
from whyidle.model.report import Report
from whyidle.model.tuning import Outcome, Risk, Trial, Unit, riskiest, within
from whyidle.tune import data_checks, learning, proof
from whyidle.tune.measurement import Measurement
from whyidle.tune.runner import Failure, OutOfTimeError, Runner
from whyidle.tune.timed_steps import checking, elastic

# One run is enough to call a trial slower only if it is this far behind.
CLEARLY_SLOWER = 0.75
LEAST_ONE_OFF_S = 1.0
FEWEST_LEARNING_STEPS = 6


@dataclass
class Baseline:
    """A proven way to run the job; at first, the plain one."""

    setup: Setup
    risk: Risk = "exact"
    gain: proof.Gain = field(default_factory=proof.Gain)
    trial: Trial | None = None
    screening: Measurement | None = None


@dataclass
class Examination:
    baseline: Baseline
    report: Report
    diagnosis: Measurement
    plain: Measurement  # The baseline, run as a screening is.
    timed_steps: TimedSteps
    longer: Measurement | None = None  # The same again, for as long as a large batch needed.

    @property
    def learner(self) -> Measurement:
        return self.longer or self.plain


@dataclass(eq=False)
class Entry:
    change: Setup
    setup: Setup
    trial: Trial
    screening: Measurement | None = None  # Absent if it failed or was rejected.
    ratio: float = 0
    same_batches: bool = True
    ratios: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    plain_rates: list[float] = field(default_factory=list)


@dataclass
class Evaluation:
    runner: Runner
    examined: Examination
    unit: Unit
    allowed: Risk
    trials: list[Trial]  # Every one of the tuning so far; new ones are added.
    on_run: Callable[[str], None]
    on_result: Callable[[Trial], None]
    most_rounds: int = proof.LOOKS[-1]
    predicted: tuple[float, float] | None = None

    def screen(self, change: Setup) -> Entry:
        baseline, plain = self.examined.baseline, self.examined.plain
        setup = baseline.setup.plus(change)
        risk = riskiest(baseline.risk, *(FIXES[name].least_risk for name in change.fixes))
        resizes = any(FIXES[name].resizes_batches for name in change.fixes)
        timed_steps = self._steps_to_time(same_batches=not (change.flags or resizes))
        self.on_run(f"trying {' '.join(change.labels)}")
        result = self.runner.run(setup, checking(timed_steps))
        trial = Trial(setup.labels, risk, "no-difference", against=baseline.setup.labels)
        trial.predicted, entry = self.predicted, Entry(change, setup, trial)
        self.trials.append(trial)
        if isinstance(result, Failure):
            trial.outcome, trial.reason = "failed", result.reason
        elif reason := self._objection(entry, result):
            trial.outcome, trial.reason = "rejected", reason
        else:
            entry.screening, entry.ratio = result, self._ratio(result, plain)
            one_off_s = result.one_off_s - plain.one_off_s
            trial.speedup, trial.rate_per_s = round(entry.ratio, 3), result.rate_per_s(self.unit)
            trial.outcome = "slower" if entry.ratio < CLEARLY_SLOWER else "no-difference"
            trial.reason = "run once"
            if one_off_s >= max(LEAST_ONE_OFF_S, plain.one_off_s / 2):
                trial.one_off_s = round(one_off_s, 1)
        self.on_result(trial)
        return entry

    def _steps_to_time(self, same_batches: bool) -> TimedSteps:
        timed_steps = self.examined.timed_steps
        return timed_steps if same_batches else elastic(timed_steps, self.examined.plain)

    def _objection(self, entry: Entry, result: Measurement) -> str | None:
        """The checks that come before speed: effect, data and loss."""
        plain, twin, trial = self.examined.plain, self.examined.diagnosis, entry.trial
        for fix in result.run.fixes:
            if fix.obstacle and fix.name in entry.change.fixes:
                return fix.describe(fix.name)
        if fault := data_checks.data_fault(plain, twin, result):
            return fault
        own_risk = riskiest(
            data_checks.measured_risk(plain, twin, result, bool(entry.change.flags)),
            *(FIXES[name].least_risk for name in entry.change.fixes),
        )
        trial.risk = riskiest(trial.risk, own_risk)
        entry.same_batches = data_checks.same_batch_size(plain, result)
        if not within(trial.risk, self.allowed):
            return f"its class proved to be {trial.risk}, which --allow rules out"
        if fault := learning.stops_learning(plain, result, own_risk != "optimisation"):
            return fault
        if self.unit not in result.work or (self.unit == "steps" and own_risk == "optimisation"):
            return "its work could not be counted, and steps of other sizes cannot be compared"
        earlier = self.examined.baseline.trial
        trial.learns_as_well = earlier.learns_as_well if earlier else None
        if own_risk == "optimisation":
            self._train_as_long_as(result)
            trial.learns_as_well = learning.learns_as_well(self.examined.learner, result)[0]
        return None

    def _train_as_long_as(self, result: Measurement) -> None:
        """The plain run may end before a large batch has taken more than a step or two."""
        examined, seconds = self.examined, learning.training_s(result)
        if learning.training_s(examined.learner) >= FEWEST_LEARNING_STEPS * result.step_s:
            return
        timed_steps = msgspec.structs.replace(
            examined.timed_steps, least_s=seconds, most_s=2 * seconds
        )
        with contextlib.suppress(OutOfTimeError):
            longer = self.runner.run(examined.baseline.setup, checking(timed_steps))
            examined.longer = examined.longer if isinstance(longer, Failure) else longer

    def _ratio(self, result: Measurement, plain: Measurement) -> float:
        unit = self.unit if self.unit in result.work and self.unit in plain.work else "steps"
        ratio = (result.rate_per_s(unit) or 0) / (plain.rate_per_s(unit) or math.inf)
        if data_checks.same_batch_size(plain, result):
            return ratio
        # Other steps were timed, which meet other pauses. Give both arms the plain job's.
        training = ratio * (1 - plain.paused_share) / (1 - result.paused_share)
        return 1 / ((1 - plain.paused_share) / training + plain.paused_share)

    def confirm(self, entries: list[Entry], on_win: Callable[[Baseline], None]) -> None:
        """Rounds of fresh runs in random order. The screening, which chose them, does not count."""
        undecided, order = list(entries), random.Random()
        try:
            while undecided:
                arms: list[Entry | None] = [None, *undecided]
                order.shuffle(arms)
                names = ", ".join(" ".join(each.change.labels) for each in undecided)
                self.on_run(f"proving {names}: round {len(undecided[0].ratios) + 1}")
                results = [(arm, self._run_arm(arm)) for arm in arms]
                plain = next(result for arm, result in results if arm is None)
                for entry, result in results:
                    if entry is not None and self._score(entry, result, plain, on_win):
                        undecided.remove(entry)
        except (OutOfTimeError, KeyboardInterrupt):
            for entry in undecided:
                outcome = self._decide(entry, last_chance=True)
                reason = (
                    "the tuning ended before this was settled"
                    if outcome == "no-difference"
                    else None
                )
                self._conclude(entry, outcome or "no-difference", on_win, reason)
            raise

    def _decide(self, entry: Entry, last_chance: bool = False) -> Outcome | None:
        earlier = (self.examined.plain, self.examined.diagnosis)
        plain_rates = [*entry.plain_rates, *(run.rate_per_s(self.unit) or 0 for run in earlier)]
        clear = proof.beats_the_best(entry.rates, plain_rates)
        last_chance |= len(entry.ratios) >= self.most_rounds
        return proof.decide(entry.ratios, len(self.trials), last_chance, clear)

    def _run_arm(self, entry: Entry | None) -> Measurement | Failure:
        if entry is None:
            return self.runner.run(self.examined.baseline.setup, self.examined.timed_steps)
        return self.runner.run(entry.setup, self._steps_to_time(entry.same_batches))

    def _score(
        self,
        entry: Entry,
        result: Measurement | Failure,
        plain: Measurement | Failure,
        on_win: Callable[[Baseline], None],
    ) -> bool:
        """Whether this round settled it."""
        trial = entry.trial
        if isinstance(result, Failure):
            trial.outcome, trial.reason = "failed", result.reason
        elif isinstance(plain, Failure):
            trial.outcome, trial.reason = "failed", f"the run without it failed: {plain.reason}"
        elif fault := learning.stops_learning(plain, result, same_batches=False):
            trial.outcome, trial.reason = "rejected", fault
        else:
            entry.ratios.append(self._ratio(result, plain))
            trial.rate_per_s = result.rate_per_s(self.unit)
            entry.rates.append(trial.rate_per_s or 0)
            entry.plain_rates.append(plain.rate_per_s(self.unit) or 0)
            outcome = self._decide(entry)
            if outcome is not None:
                self._conclude(entry, outcome, on_win)
            return outcome is not None
        trial.speedup = None
        self.on_result(trial)
        return True

    def _conclude(
        self,
        entry: Entry,
        outcome: Outcome,
        on_win: Callable[[Baseline], None],
        reason: str | None = None,
    ) -> None:
        trial, baseline = entry.trial, self.examined.baseline
        trial.outcome, trial.rounds, trial.reason = outcome, len(entry.ratios), reason
        if entry.ratios:
            trial.speedup = round(statistics.geometric_mean(entry.ratios), 3)
        if trial.rounds >= proof.LOOKS[0]:
            gain = proof.gain_of(entry.ratios, len(self.trials))
            trial.interval = gain.interval
        if outcome == "faster":
            assert entry.screening is not None
            total = baseline.gain.times(gain)
            trial.speedup, trial.interval = round(total.speedup, 3), total.interval
            trial.against = []
            if trial.predicted:
                low, high = (round(each * baseline.gain.speedup, 2) for each in trial.predicted)
                trial.predicted = low, high
            if one_off_s := sum(each.one_off_s or 0 for each in (trial, baseline.trial) if each):
                trial.one_off_s = one_off_s
                saved_s = entry.screening.step_s * (total.speedup - 1)
                trial.payback_steps = math.ceil(one_off_s / saved_s)
            if trial.learns_as_well is False:
                trial.reason = learning.learns_as_well(self.examined.learner, entry.screening)[1]
            else:
                on_win(Baseline(entry.setup, trial.risk, total, trial, entry.screening))
        self.on_result(trial)
