"""The loop: diagnose, try what the findings call for, keep what is proven, and diagnose again."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from whyidle.diagnose.verdict import diagnose
from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.errors import InputError
from whyidle.model.plan import Setup
from whyidle.model.tuning import RISKS, BatchCurve, LossCurve, Risk, Trial, Unit, within
from whyidle.tune import curve, proof, series
from whyidle.tune.candidates import candidates
from whyidle.tune.evaluation import Baseline, Entry, Evaluation, Examination
from whyidle.tune.measurement import Measurement
from whyidle.tune.runner import Failure, OutOfTimeError, Runner
from whyidle.tune.timed_steps import checking, for_diagnosis, plan_steps

# A screening is one noisy run, so a fix with a reason behind it gets the benefit of the doubt.
WORTH_PROVING = {"finding": 0.9, "user": 0.8, "guess": 1.06}
RUNS_FOR_A_PROOF = 1 + 2 * proof.LOOKS[0]


class UnrunnableError(InputError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


@dataclass
class Request:
    allowed: Risk
    varied: dict[str, list[str]]
    only: list[Setup]  # Fixes that the user named, in place of those that findings call for.


@dataclass
class Search:
    runner: Runner
    request: Request
    on_run: Callable[[str], None]
    on_result: Callable[[Trial | None], None]
    trials: list[Trial] = field(default_factory=list)
    winners: list[Baseline] = field(default_factory=list)
    examined: list[Examination] = field(default_factory=list)
    batch_curve: BatchCurve | None = None
    loss_curves: list[LossCurve] = field(default_factory=list)
    unit: Unit = "steps"
    _tried: set[tuple[str, int]] = field(default_factory=set)
    _lost: set[str] = field(default_factory=set)
    _risks: dict[str, Risk] = field(default_factory=dict)

    def run(self) -> None:
        flags = {name: values[0] for name, values in self.request.varied.items()}
        first = self._examine(Baseline(Setup(flags=flags)))
        units: tuple[Unit, ...] = ("tokens", "samples", "steps")
        self.unit = next(unit for unit in units if unit in first.plain.work)
        self.on_result(None)
        # The lower classes then get what was proven only on top of a riskier fix.
        for ceiling in reversed(RISKS[: RISKS.index(self.request.allowed) + 1]):
            while self._try_next(ceiling):
                pass

    def best(self, ceiling: Risk) -> Baseline | None:
        allowed = [each for each in self.winners if within(each.risk, ceiling)]
        return max(allowed, key=lambda each: each.gain.speedup, default=None)

    def _examine(self, baseline: Baseline) -> Examination:
        for known in self.examined:
            if known.baseline is baseline:
                return known
        labels = " ".join(baseline.setup.labels)
        self.on_run(f"diagnosing the job {'with ' + labels if labels else 'as it is'}")
        diagnosis = _must_run(self.runner.run(baseline.setup, for_diagnosis(self.runner.left_s)))
        report = diagnose(diagnosis.recording)
        if baseline.setup.loader is None and diagnosis.loader:
            identity = diagnosis.loader.identity
            baseline.setup = msgspec.structs.replace(baseline.setup, loader=identity)
        step_ms = report.throughput.step_ms
        timed_steps = plan_steps(diagnosis, step_ms / 1000 if step_ms else diagnosis.step_s)
        # Listed first, so that the diagnosis is kept even if there is time for nothing else.
        examination = Examination(baseline, report, diagnosis, diagnosis, timed_steps)
        self.examined.append(examination)
        examination.plain = _must_run(self.runner.run(baseline.setup, checking(timed_steps)))
        return examination

    def _try_next(self, ceiling: Risk) -> bool:
        baseline = self.best(ceiling) or self.examined[0].baseline
        named = self._named_candidates()
        if named and not any(self._is_open(each, baseline, ceiling) for each in named):
            return False
        examined = self._examine(baseline)
        offered = named or candidates(examined.report, examined.diagnosis)
        candidate = next((c for c in offered if self._is_open(c, baseline, ceiling)), None)
        if candidate is None:
            return False
        if not (named or self._has_time_to_prove()):
            raise OutOfTimeError
        self._tried.add((candidate.name, id(baseline)))
        if candidate.partner and not all(
            within(FIXES[name].least_risk, ceiling) for name in candidate.partner.fixes
        ):
            candidate.partner = None
        self._evaluate(candidate, examined)
        return True

    def _named_candidates(self) -> list[Candidate]:
        varied = [
            Candidate([Setup(flags={name: value}) for value in values[1:]], "user")
            for name, values in self.request.varied.items()
        ]
        return varied + [Candidate([each], "user") for each in self.request.only]

    def _is_open(self, candidate: Candidate, baseline: Baseline, ceiling: Risk) -> bool:
        change, name = candidate.changes[0], candidate.name
        risks = [self._risks.get(name, "exact"), *(FIXES[n].least_risk for n in change.fixes)]
        if (name, id(baseline)) in self._tried or not all(within(r, ceiling) for r in risks):
            return False
        in_force = set(baseline.setup.labels)
        if any(in_force >= set(each.labels) for each in candidate.changes):
            return False
        # A doubling went as far as it paid. Trying on from there would only chase noise.
        if candidate.doubles in baseline.setup.fixes or name in self._lost:
            return False
        return len(change.fixes) < 2 or change.fixes.keys().isdisjoint(baseline.setup.fixes)

    def _has_time_to_prove(self) -> bool:
        return self.runner.left_s > RUNS_FOR_A_PROOF * self.runner.run_s

    def _evaluate(self, candidate: Candidate, examined: Examination) -> None:
        evaluation = Evaluation(
            self.runner,
            examined,
            self.unit,
            self.request.allowed,
            self.trials,
            self.on_run,
            self.on_result,
        )
        evaluation.predicted = candidate.predicted
        if candidate.source == "guess":
            evaluation.most_rounds = proof.ROUNDS_BEYOND_LUCK  # The budget has better uses.
        entries: list[Entry] = []
        for change in candidate.changes:
            entries.append(evaluation.screen(change))
            self._draw_curve(examined, entries)
        while candidate.doubles and (doubled := series.doubled(candidate.doubles, entries)):
            if not self._has_time_to_prove():
                break
            entries.append(evaluation.screen(doubled))
            self._draw_curve(examined, entries)
        if (joined := series.with_partner(candidate, entries)) and self._has_time_to_prove():
            entries.append(evaluation.screen(joined))
        runs = [(" ".join(each.trial.fixes), each.screening) for each in entries]
        runs[:0] = [("as it is", examined.learner)] * (not self.loss_curves)
        curves = (curve.of_losses(self.examined[0].plain, label, run) for label, run in runs if run)
        self.loss_curves += filter(None, curves)
        hopeful = [each for each in entries if each.ratio >= WORTH_PROVING[candidate.source]]
        if candidate.doubles:
            hopeful = series.shortlist(examined.plain, hopeful, self.unit)
        evaluation.confirm(hopeful, self.winners.append)
        won = [e.trial.risk for e in entries if any(w.trial is e.trial for w in self.winners)]
        if won:
            self._risks[candidate.name] = min(won, key=RISKS.index)
            if examined.baseline.risk != "exact":
                del self._risks[candidate.name]  # Its own class is hidden by the baseline's.
        else:
            self._lost.add(candidate.name)

    def _draw_curve(self, examined: Examination, entries: list[Entry]) -> None:
        change, plain = entries[0].change, examined.plain
        if "batch_size" in change.fixes and plain.loader:
            label = f"batch_size={plain.loader.batch_size}"
        elif change.flags and not all(each.same_batches for each in entries):
            (name,) = change.flags
            label = f"{name}={examined.baseline.setup.flags[name]}"
        else:
            return
        self.batch_curve = curve.draw(plain, label, entries, self.unit)
        self.on_result(None)


def _must_run(result: Measurement | Failure) -> Measurement:
    if isinstance(result, Failure):
        raise UnrunnableError(result)
    return result
