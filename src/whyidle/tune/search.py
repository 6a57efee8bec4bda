"""The loop: diagnose, try what the findings call for, keep what is proven, and diagnose again."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Diagnosis, Setup
from whyidle.model.tuning import RISKS, BatchCurve, LossCurve, Risk, within
from whyidle.tune import blocks, budget, caching, confirmation, curve, narrowing, series
from whyidle.tune.candidates import candidates
from whyidle.tune.checks import Checks
from whyidle.tune.evaluation import Evaluation
from whyidle.tune.examination import Baseline, Entry, Examination
from whyidle.tune.failure import JobError, OutOfTimeError
from whyidle.tune.learning import NO_TIME
from whyidle.tune.pauses import gain_with_pauses
from whyidle.tune.policy import Policy
from whyidle.tune.proof import LEAST_GAIN
from whyidle.tune.proving import UNSETTLED, Proving
from whyidle.tune.tally import Tally
from whyidle.tune.terms import read_terms

# Once the job is this much faster, its findings may call for a fix again that had lost.
WORTH_ANOTHER_TRY = 1.25
USUAL_SAVING = 1 / 3  # Of a run, by a fix with a one-off cost.
LEAST_PROVING_S = 20.0
LONGEST_GUESS_S = 15.0
# A candidate is begun if this much of its likely cost is left.
LEAST_SHARE_OF_COST = 0.7
# Where nothing else is left to do.
LAST_SHARE_OF_COST, LAST_PROVING_S = 0.35, 120.0


@dataclass
class Search:
    tally: Tally
    policy: Policy
    earlier: list[Candidate] = field(default_factory=list)  # Tried first: they won before.
    broke: set[str] = field(default_factory=set)  # The labels of what failed or was rejected.
    awaits_second_epoch: bool = False  # Before which a real run's cache can show no gain.
    loss_curves: list[LossCurve] = field(default_factory=list)
    confirmed: Baseline | None = None
    unsettled: dict[str, Candidate] = field(default_factory=dict)
    _draw: Callable[[], BatchCurve | None] | None = None
    _checks: dict[int, Checks] = field(default_factory=dict)
    _tried: set[tuple[str, int]] = field(default_factory=set)
    _tried_at_speedup: dict[str, float] = field(default_factory=dict)
    _unfinished: dict[tuple[str, int], list[Entry]] = field(default_factory=dict)
    _narrowed: set[int] = field(default_factory=set)
    _lost: set[str] = field(default_factory=set)
    _risks: dict[str, Risk] = field(default_factory=dict)

    @property
    def batch_curve(self) -> BatchCurve | None:
        return self._draw() if self._draw else None

    def run(self) -> None:
        tally, runner, policy = self.tally, self.tally.runner, self.policy
        flags = {name: value for values in policy.varied for name, value in values[0].items()}
        first = self._examine(Baseline(Setup(flags=flags)))
        may_fill = any(caching.fills_first(each.changes[0]) for each in self._called_for(first))
        if may_fill or not policy.is_real_run:
            with contextlib.suppress(OutOfTimeError):
                self._read_terms(first)
        tally.on_result(None)
        tally.on_run(budget.plan(runner, self.untried(), first.rhythm))
        self.try_candidates()

    def try_candidates(self) -> None:
        runner, policy = self.tally.runner, self.policy
        # The lower levels then get what was proven only on top of a riskier fix.
        ceilings = RISKS[RISKS.index(policy.allowed) :: -1]
        with contextlib.suppress(OutOfTimeError):
            for ceiling in ceilings[:1] if policy.is_real_run else ceilings:
                while self._try_next(ceiling):
                    pass
                if ceiling == policy.allowed and not policy.is_real_run:
                    self._use_what_is_left()
                self._narrow(ceiling)
        runner.reserve_s = 0
        if not policy.is_real_run:
            with contextlib.suppress(OutOfTimeError):
                self._confirm()
            self._restate_gains()

    def _read_terms(self, first: Examination) -> None:
        runner = self.tally.runner
        runner.readings, runner.terms = read_terms(runner, first)
        loader = first.diagnosis.loader
        if runner.terms.batch_size and not (loader and loader.batch_size):
            runner.needs_a_start.add("batch_size")  # Only the job's own setting reaches it.

    def anew(self) -> "Search":
        """Return a search of the same job, which has changed. It begins with what won here."""
        best, tally = self.best(), dataclasses.replace(self.tally, winners=[], examined=[])
        earlier = [Candidate([Setup(best.setup.fixes)], "finding", rule=best.rule)] if best else []
        return Search(tally, self.policy, earlier, self.broke)

    def best(self, ceiling: Risk | None = None) -> Baseline | None:
        most = ceiling or self.policy.allowed
        allowed = [each for each in self.tally.winners if within(each.risk, most)]
        return max(allowed, key=lambda each: each.gain.speedup, default=None)

    def latest(self) -> Examination:
        """Return the diagnosis of the best way to run the job or, without one, the last."""
        baseline = self.best() or self.tally.examined[0].baseline
        known = [each for each in self.tally.examined if each.baseline is baseline]
        return (known or self.tally.examined)[-1]

    def untried(self) -> list[Candidate]:
        baseline = self.best() or self.tally.examined[0].baseline
        return self._open(self.latest(), baseline, self.policy.allowed)

    @property
    def _profiles_once(self) -> bool:
        # A profiler that stays attached slows every launch, and would flatter a fix for launches.
        examined = self.tally.examined
        lingers = bool(examined) and examined[0].diagnosis.result.profiler_lingers
        return lingers or self.policy.is_real_run

    def _examine(self, baseline: Baseline) -> Examination:
        tally, runner = self.tally, self.tally.runner
        for known in tally.examined:
            if known.baseline is baseline:
                return known
        labels = " ".join(baseline.setup.labels)
        tally.on_run(f"diagnosing the job {'with ' + labels if labels else 'as it is'}")
        is_new_start = baseline.entry is None or not baseline.entry.is_switched
        is_checked = is_new_start and not self.policy.is_real_run
        kind: Diagnosis = "light" if self._profiles_once else "profiled"
        block = blocks.for_diagnosis(runner.left_s, kind, is_checked)
        diagnosis = (runner.start if is_new_start else runner.run)(baseline.setup, block)
        assert runner.job is not None
        examination = runner.job.examine(baseline, diagnosis)
        examination.starts = [diagnosis] * is_checked
        if diagnosis.result.profiler_lingers:
            runner.close()
        if baseline.setup.loader is None and diagnosis.loader:
            baseline.setup = replace(baseline.setup, loader=diagnosis.loader.identity)
        tally.examined.append(examination)
        return examination

    def _try_next(self, ceiling: Risk) -> bool:
        runner, first = self.tally.runner, self.tally.examined[0]
        self.withdraw_what_gave_up()
        baseline = self.best(ceiling) or first.baseline
        is_named = bool(self.policy.varied or self.policy.only)
        if is_named and not self._open(first, baseline, ceiling):
            return False
        try:
            examined = self._examine(baseline)
        except JobError as error:
            self._withdraw(baseline, f"in a longer run, {error.reason}")
            return True
        offered = self._open(examined, baseline, ceiling)
        costs_s = [budget.cost_s(runner, each, examined.rhythm) for each in offered]
        for candidate, cost_s in zip(offered, costs_s, strict=True):
            if is_named or runner.left_s > LEAST_SHARE_OF_COST * cost_s:
                share_s = 0 if self.policy.is_real_run else runner.left_s * cost_s / sum(costs_s)
                allowed_s = max(2 * share_s, 2 * cost_s, LEAST_PROVING_S)
                if not is_named and any(map(budget.compares_losses, offered)):
                    allowed_s = max(2 * cost_s, LEAST_PROVING_S)  # Those can use all that is left.
                if candidate.source == "guess":
                    allowed_s = max(min(allowed_s, LONGEST_GUESS_S), 1.5 * cost_s)
                is_last = candidate is offered[-1] or is_named or self.policy.is_real_run
                self._evaluate(candidate, examined, allowed_s, gives_way=not is_last)
                return True
        return False

    def _use_what_is_left(self) -> None:
        """Go back to the small gains that gave way, and then begin what may not fit."""
        runner, ceiling = self.tally.runner, self.policy.allowed
        again = [each for each in self.unsettled.values() if not budget.compares_losses(each)]
        for candidate in [*again, *self.untried()]:
            examined = self.latest()
            cost_s = budget.cost_s(runner, candidate, examined.rhythm)
            is_current = examined.baseline is (self.best() or self.tally.examined[0].baseline)
            is_new = candidate.changes[0].fixes.keys().isdisjoint(examined.baseline.setup.fixes)
            is_new &= candidate in again or candidate.name in {n.name for n in self.untried()}
            if is_current and is_new and runner.left_s > LAST_SHARE_OF_COST * cost_s:
                self._evaluate(candidate, examined, max(LAST_PROVING_S, 2 * cost_s), False)
                if runner.left_s > cost_s:  # More time would not help.
                    self.unsettled.pop(candidate.name, None)
                while self._try_next(ceiling):
                    pass

    def _narrow(self, ceiling: Risk) -> None:
        best = None if self.policy.is_real_run else self.best(ceiling)
        first = self.tally.examined[0]
        if best and narrowing.is_wanted(best) and id(best) not in self._narrowed:
            self._narrowed.add(id(best))
            checks, candidate = self._checks[id(first)], Candidate([best.setup])
            narrowing.narrow(best, Evaluation(self.tally, self.policy, first, checks, candidate))

    def _open(self, examined: Examination, baseline: Baseline, ceiling: Risk) -> list[Candidate]:
        varied = [
            Candidate([Setup(flags=each) for each in values[1:]], "user")
            for values in self.policy.varied
        ]
        named = varied + [Candidate([each], "user") for each in self.policy.only]
        by_name: dict[str, Candidate] = {}
        for each in named or self._called_for(examined):
            if each.partner and not self.policy.allows(each.partner, ceiling):
                each.partner = None
            if self._is_open(each, baseline, ceiling):
                by_name.setdefault(each.name, each)
        return list(by_name.values())

    def _called_for(self, examined: Examination) -> list[Candidate]:
        # A later diagnosis without a profiler cannot see all that the first one found.
        diagnoses = [examined, *self.tally.examined[: self._profiles_once]]
        guesses, terms = not self.policy.is_real_run, self.tally.runner.terms
        called_for = [each for n in diagnoses for each in candidates(n, terms, guesses)]
        return [*self.earlier, *budget.in_order(self.tally.runner, called_for, examined.rhythm)]

    def _is_open(self, candidate: Candidate, baseline: Baseline, ceiling: Risk) -> bool:
        change, name = candidate.changes[0], candidate.name
        is_allowed = within(self._risks.get(name, "exact"), ceiling)
        if (name, id(baseline)) in self._tried or not (
            is_allowed and self.policy.allows(change, ceiling)
        ):
            return False
        is_early = (
            self.awaits_second_epoch or (self.tally.epochs or math.inf) < caching.FEWEST_EPOCHS
        )
        if caching.fills_first(change) and is_early and candidate.source != "user":
            return False
        run_s = self.tally.run_s / baseline.gain.speedup
        if candidate.source != "user" and budget.usual_one_off_s(change) > USUAL_SAVING * run_s:
            return False  # The run is too short to repay it.
        in_force, own = set(baseline.setup.labels), self.tally.examined[0].diagnosis.loader
        if own and candidate.source != "user":  # Back to the job's own number is no fix.
            in_force.add(f"workers={own.workers}")
        if any(in_force >= set(each.labels) for each in candidate.changes):
            return False
        gave_up = {label.partition("=")[0] for label in self.tally.runner.switched_off}
        if self.broke & set(change.labels) or (
            gave_up & {*change.fixes} and candidate.source != "user"
        ):
            return False
        # A doubling went as far as it paid. Trying on from there would only chase noise.
        if candidate.doubles in baseline.setup.fixes or name in self._lost:
            speedup = baseline.gain.speedup / self._tried_at_speedup.get(name, 1)
            return candidate.source == "finding" and speedup >= WORTH_ANOTHER_TRY
        return len(change.fixes) < 2 or change.fixes.keys().isdisjoint(baseline.setup.fixes)

    def _evaluate(
        self, candidate: Candidate, examined: Examination, allowed_s: float, gives_way: bool
    ) -> None:
        tally, baseline = self.tally, examined.baseline
        checks = Checks(tally.runner, examined, self.policy)
        checks = self._checks.setdefault(id(examined), checks)
        evaluation = Evaluation(tally, self.policy, examined, checks, candidate)
        entries = self._unfinished.pop((candidate.name, id(baseline)), [])
        self.unsettled[candidate.name] = candidate
        if budget.compares_losses(candidate):  # Its last run, from the start, is a confirmation.
            tally.runner.reserve_s = 0
        try:
            for chosen in [entries] if entries else self._shortlists(evaluation, entries):
                Proving(evaluation).prove(chosen, allowed_s, gives_way)
                if not all(each.is_out or each.learns_less for each in chosen):
                    break
            gains = [
                n.trial.speedup or 1 for n in entries if n.trial.reason in (UNSETTLED, NO_TIME)
            ]
            candidate.saving = 1 - 1 / max([1, *gains])
            if max([1, *gains]) < LEAST_GAIN:
                del self.unsettled[candidate.name]
            # A later try goes on from the pairs that these have.
            unfinished = [n for n in entries if n.trial.reason == UNSETTLED and n.is_switched]
            self._unfinished[candidate.name, id(baseline)] = unfinished
        finally:
            tally.runner.close_waiting()
            if entries:
                self._draw_curves(examined, entries)
            self._note_outcome(candidate, baseline, entries)

    def _shortlists(self, evaluation: Evaluation, entries: list[Entry]) -> Iterator[list[Entry]]:
        """Screen a candidate's values, adding each to `entries`, and return those to prove."""
        runner, candidate, examined = self.tally.runner, evaluation.candidate, evaluation.examined
        cost_s = budget.cost_s(runner, candidate, examined.rhythm)
        for change in candidate.changes:
            entries.append(evaluation.screen(change))
        while candidate.doubles and runner.left_s > LEAST_SHARE_OF_COST * cost_s:
            if not (doubled := series.doubled(candidate.doubles, entries, examined)):
                break
            entries.append(evaluation.screen(doubled))
        if joined := series.with_partner(candidate, entries):
            entries.append(evaluation.screen(joined))
        return series.shortlists(evaluation, entries)

    def _note_outcome(self, candidate: Candidate, baseline: Baseline, entries: list[Entry]) -> None:
        name, runner = candidate.name, self.tally.runner
        if runner.why_given_up(baseline.setup):  # That is no fault of this candidate's.
            return
        won = [each for each in self.tally.winners if each.entry in entries]
        if won:
            self.unsettled.pop(name, None)
        self._tried.add((name, id(baseline)))
        self._tried_at_speedup[name] = max(each.gain.speedup for each in (baseline, *won))
        self.broke.update(*(each.change.labels for each in entries if each.is_out))
        if won and won[-1].entry:
            # With no time for both, more proofs are worth more than a confirmation.
            runner.reserve_s, cost_s = 0, confirmation.cost_s(runner, won[-1].entry.step_s)
            if confirmation.needs_a_start(won[-1].entry) and runner.left_s > cost_s:
                reaching_s = confirmation.reaching_evaluation_s(self.tally.examined[0], won[-1])
                runner.reserve_s = cost_s + (reaching_s if reaching_s < runner.left_s / 5 else 0)
        if not won:
            self._lost.add(name)
        elif baseline.risk == "exact":  # Otherwise its own class is hidden by the baseline's.
            self._risks[name] = min((each.risk for each in won), key=RISKS.index)

    def _draw_curves(self, examined: Examination, entries: list[Entry]) -> None:
        change, learning = entries[0].change, self.tally.learning
        runs = [(" ".join(each.trial.fixes), each.training) for each in entries if each.training]
        if runs and learning.plain:
            plain = learning.plain.compared_with
            drawn = (curve.of_losses(plain, *each) for each in [("as it is", plain), *runs])
            self.loss_curves = list(filter(None, drawn))
        if "batch_size" in change.fixes:
            loader = examined.diagnosis.loader
            size = (loader and loader.batch_size) or self.tally.runner.terms.own_batch_size
            label = f"batch_size={size}"
        elif change.flags and not all(each.same_batches for each in entries):
            label = " ".join(f"{n}={examined.baseline.setup.flags[n]}" for n in change.flags)
        else:
            return
        before, winners = self.tally.examined[0].report.throughput, self.tally.winners
        self._draw = functools.partial(
            curve.draw, label, entries, learning, winners, examined.baseline, before
        )

    def _confirm(self) -> None:
        tally = self.tally
        while (best := self.best()) and best.entry and best is not self.confirmed:
            reason = None
            if confirmation.needs_a_start(best.entry):
                tally.on_run(f"confirming {' '.join(best.setup.labels)} in a new start")
                reason = confirmation.objection(tally.runner, tally.examined[0], best)
            if reason is None:
                self.confirmed = best
                reason = confirmation.time_evaluations(tally.runner, tally.examined[0], best)
            if reason:
                self._withdraw(best, f"applied from the start, {reason}")
            self._restate_gains()

    def _restate_gains(self) -> None:
        """Count evaluation and saves as the whole tuning has met them, with each set of fixes."""
        tally = self.tally
        for winner in list(tally.winners):
            assert winner.trial is not None
            winner.gain = gain_with_pauses(winner, tally.runner.pauses, tally.examined[0].diagnosis)
            tally.state_gain(winner.trial, winner.gain)
            if winner.gain.low <= 1:
                self._withdraw(winner, "it gains nothing once evaluation and saves are counted")
        tally.on_result(None)

    def withdraw_what_gave_up(self) -> None:
        for winner in list(self.tally.winners):
            if reason := self.tally.runner.why_given_up(winner.setup):
                self._withdraw(winner, reason)

    def _withdraw(self, winner: Baseline, reason: str) -> None:
        assert winner.entry is not None
        self.tally.winners.remove(winner)
        winner.entry.drop("rejected", reason)
        self.tally.on_result(winner.trial)
