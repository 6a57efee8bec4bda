"""Diagnoses the run, proves what the findings call for, and looks again when its pace changes."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from whyidle.diagnose.verdict import diagnose
from whyidle.fixes import FIXES, LEAST_RESTART_SHARE
from whyidle.model.plan import Block, Setup
from whyidle.model.recording import Recording
from whyidle.model.report import Finding, Report
from whyidle.model.tuning import Outcome, Risk, Trial, riskiest
from whyidle.tune import blocks, proof
from whyidle.tune.evaluation import CLEARLY_SLOWER, UNSETTLED
from whyidle.tune.examination import Baseline, Entry
from whyidle.tune.measurement import Measurement
from whyidle.tune.online import choices
from whyidle.tune.online.job import OnlineJob

DIAGNOSED_STEPS, DIAGNOSED_S = 16, 1.5
FIRST_SETTLE_CALLS = 6  # The dataset is watched for a few batches before workers start.
MOST_PAIRS = 60
PACE_STEPS, PACE_S = 20, 3.0
NEW_PACE, TIMES_SEEN = 1.3, 2
# Each look costs the job a little, so each comes later than the last.
FIRST_REST_S, LONGEST_REST_S = 10.0, 1800.0
MORE_WORKERS = 1.4
FAR_SLOWER = 2
LONGEST_EPOCH_S = 10.0
PERSISTENT = Setup({"persistent_workers": "true"})
ELSEWHERE = "--auto changed nothing: some of the job's ranks are out of its reach."


@dataclass
class OnlineSearch:
    job: OnlineJob
    allowed: Risk
    say: Callable[[str], None]
    started_s: float
    first: tuple[Report, Recording] | None = None
    latest: Report | None = None
    trials: list[Trial] = field(default_factory=list)
    winners: list[Baseline] = field(default_factory=lambda: [Baseline(Setup())])
    notes: list[str] = field(default_factory=list)
    # When each speed-up came into force, by the time that steps had taken so far.
    periods: list[tuple[float, float]] = field(default_factory=list)
    _tried: set[str] = field(default_factory=set)
    _broke: set[str] = field(default_factory=set)
    _most_workers: int = 0
    _own_workers: int = 0  # Of the job's loader.
    _usual_s: float | None = None  # A step, as last diagnosed.
    _is_first_phase: bool = True

    @property
    def kept(self) -> Baseline:
        return self.winners[-1]

    def run(self) -> None:
        """Until the job ends."""
        job, progress = self.job, self.job.progress
        job.let_train(1, 0)
        job.let_train(DIAGNOSED_STEPS, DIAGNOSED_S)
        while not progress.can_be_diagnosed:
            job.wait(0.1)
        recording = job.recording()
        job.ranks = len(recording.processes)
        if job.ranks != max(each.world_size or 1 for each in recording.processes):
            self.notes.append(ELSEWHERE)
            return
        rest_s = FIRST_REST_S
        while True:
            self._improve(recording)
            self._await_new_pace(rest_s, recording)
            rest_s = min(2 * rest_s, LONGEST_REST_S)
            self._tried, self._is_first_phase = set(), False
            recording = self._diagnose_anew()
            if self.kept.entry:
                self._prove_again(recording)
                recording = recording if self.kept.entry else self._diagnose_anew()

    def _diagnose_anew(self) -> Recording:
        self.job.keep(self.kept.setup.fixes, diagnosis=True)
        self.job.let_train(2, 0.6)  # Until it has seen the order.
        self.job.let_train(DIAGNOSED_STEPS, DIAGNOSED_S)
        return self.job.recording()

    def _improve(self, recording: Recording) -> None:
        while True:
            self.latest, before = diagnose(recording), self.kept
            run = recording.processes[0].run
            self._usual_s = blocks.steady_step_s(run) if run else None
            if self.first is None and (
                offer := choices.gain_by_numerics(self.latest, self.allowed)
            ):
                self.say(offer)
            self.first = self.first or (self.latest, recording)
            if "workers" not in before.setup.fixes:
                self._most_workers = choices.most_workers(self.latest, recording)
                self._own_workers = choices.own_workers(recording)
            for change, finding in self._changes(self.latest):
                self._try(change, finding.rule, recording)
                if self.kept is not before:
                    break
            else:
                return
            recording = self._diagnose_anew()

    def _changes(self, report: Report) -> list[tuple[Setup, Finding]]:
        assert self.first is not None
        # Only the first diagnosis had a profiler window.
        findings = [*report.findings, *self.first[0].findings * self._is_first_phase]
        found, in_force = list(choices.changes(findings, self.allowed)), self.kept.setup.fixes
        if waiting := choices.waiting_for_input(report):
            workers = int(in_force.get("workers", self._own_workers))
            wanted = min(choices.workers_for(waiting, workers), self._most_workers)
            more = Setup({"workers": str(wanted)})
            if wanted > MORE_WORKERS * workers and choices.is_allowed("workers", self.allowed):
                # Workers that lose alone may win if they outlast short epochs.
                found += [(more, waiting), (more.plus(PERSISTENT), waiting)][: 2 - bool(workers)]
        found.sort(key=lambda each: findings.index(each[1]))
        return [each for each in found if each[0].labels[0] not in self.kept.setup.labels]

    def _try(self, change: Setup, rule: str, recording: Recording) -> None:
        self.drop_what_gave_up()
        label, base = " ".join(change.labels), self.kept
        if self._broke & change.fixes.keys() or label in self._tried:
            return
        self._tried.add(label)
        risk = riskiest(base.risk, *(FIXES[name].online or "numerics" for name in change.fixes))
        setup = base.setup.plus(change)
        trial = Trial(setup.labels, risk, "no-difference", against=base.setup.labels)
        entry = Entry(change, setup, trial, is_switched=True)
        if gain := self._prove(entry, base.setup, recording):
            total = base.gain.times(gain)
            self._keep([*self.winners, Baseline(setup, trial.risk, total, entry)])
            self.say(f"{label} is on: {gain.speedup:.2f}× as fast, for {rule}")
        else:
            self._keep(self.winners)
            self._broke.update(list(change.fixes)[-1:] * entry.is_out)

    def _prove_again(self, recording: Recording) -> None:
        kept = self.kept
        trial = Trial(kept.setup.labels, kept.risk, "no-difference")
        entry = Entry(kept.setup, kept.setup, trial, is_switched=True)
        if gain := self._prove(entry, Setup(), recording):
            self._keep([self.winners[0], Baseline(kept.setup, trial.risk, gain, entry)])
        else:
            self._keep(self.winners[:1])
            self.say(f"{' '.join(kept.setup.labels)} is off again: it no longer gains")

    def _keep(self, winners: list[Baseline]) -> None:
        self.winners, kept, progress = winners, winners[-1], self.job.progress
        self.job.keep(kept.setup.fixes)
        self.periods.append((progress.stepping_s, kept.gain.speedup))
        if kept.trial and kept.trial.proven_at_s is None:
            trial, gain = kept.trial, kept.gain
            trial.speedup, trial.interval, trial.against = round(gain.speedup, 3), gain.interval, []
            trial.proven_at_s = round(time.monotonic() - self.started_s, 1)

    def drop_what_gave_up(self) -> bool:
        """On every rank, if it did so on one."""
        off = self.job.progress.switched_off
        self._broke.update(label.partition("=")[0] for label in off)
        sound = [each for each in self.winners if off.keys().isdisjoint(each.setup.labels)]
        if sound[-1] is self.kept:
            return False
        for trial in filter(None, (each.trial for each in self.winners)):
            for label in off.keys() & trial.fixes:
                trial.reason = f"{label} {off[label]}"
        self._keep(sound)
        return True

    def _prove(self, entry: Entry, base: Setup, recording: Recording) -> proof.Gain | None:
        """The arms get the same batches in turn, so their work is counted in steps."""
        trial = entry.trial
        self.trials.append(trial)
        progress, steps_before = self.job.progress, self.job.progress.steps
        self.periods.append((progress.stepping_s, 1))
        chance, trial.reason = proof.chance_for(len(self.trials)), UNSETTLED
        (plain,) = self.job.run([Block(1, 2, fixes=base.fixes)], base.fixes)
        if objection := _objection(entry.change, plain):
            entry.drop("rejected", objection)
            return None
        first = self._block(entry, entry.setup, plain, FIRST_SETTLE_CALLS, 2)
        (own,) = self.job.run([first], base.fixes)
        run = recording.processes[0].run
        assert run is not None
        rhythm, outcome = blocks.rhythm_of(run, plain), None
        while not (own.obstacles or outcome) and _is_worth_a_pair(entry):
            plain, own = pair = self._pair(rhythm, entry, base, (plain, own))
            entry.rounds.append(pair)
            if len(entry.rounds) > 1:  # The job may end in the next pair.
                _show_gain(entry)
            outcome = _decide(entry.pairs(entry.rounds), chance)
        if own.obstacles:
            entry.drop("rejected", "; ".join(own.obstacles.values()))
            return None
        entry.latest, gain, began_s = own, _show_gain(entry), self.periods[-1][0]
        # The trial's own steps would have taken this long in the plain job.
        plain_s = (progress.steps - steps_before) * median(each.step_s for each, _ in entry.rounds)
        plain_s *= self.kept.gain.speedup if base.fixes else 1
        self.periods[-1] = began_s, plain_s / max(progress.stepping_s - began_s, 1e-3)
        trial.outcome, trial.reason = outcome or "no-difference", None if outcome else UNSETTLED
        trial.rate_per_s = 1 / entry.step_s
        return gain if outcome == "faster" else None

    def _pair(
        self,
        rhythm: blocks.Rhythm,
        entry: Entry,
        base: Setup,
        latest: tuple[Measurement, Measurement],
    ) -> tuple[Measurement, Measurement]:
        ordered, arms, setups = [], random.SystemRandom().sample((0, 1), 2), (base, entry.setup)
        for arm in arms:
            block = rhythm.switched([latest[arm], *latest])
            # Ranks must not go by their clocks, so the length is fixed beforehand.
            turns = math.ceil(block.least_s / latest[arm].call_s / block.timed_calls)
            settle_calls, calls = block.settle_calls, min(turns, 3) * block.timed_calls
            if latest[arm].call_s > FAR_SLOWER * latest[1 - arm].call_s:  # It needs no fine timing.
                settle_calls, calls = 1, math.ceil(turns / 2) * block.timed_calls
            ordered.append(self._block(entry, setups[arm], latest[arm], settle_calls, calls))
        # Until the next order comes, the job need not go at the slower pace.
        then = setups[latest[0].call_s > FAR_SLOWER * latest[1].call_s].fixes
        results = dict(zip(arms, self.job.run(ordered, then), strict=True))
        return results[0], results[1]

    def _block(
        self, entry: Entry, setup: Setup, like: Measurement, settle_calls: int, calls: int
    ) -> Block:
        """Workers become persistent only as an epoch begins, so their blocks are whole epochs."""
        loader, batches = like.loader, like.result.batches_per_step
        if loader and "persistent_workers" in entry.change.fixes:
            calls = math.ceil((loader.epoch_batches or 1) / batches)
            settle_calls = calls + 1 if "persistent_workers" in setup.fixes else 1
        return Block(settle_calls, calls, fixes=setup.fixes)

    def _await_new_pace(self, rest_s: float, recording: Recording) -> None:
        progress, until_s = self.job.progress, time.monotonic() + rest_s
        usual_s, unusual = self._usual_s, 0
        while unusual < TIMES_SEEN or time.monotonic() < until_s:
            steps, stepping_s = progress.steps, progress.stepping_s
            self.job.let_train(PACE_STEPS, PACE_S, poll_s=1)
            if self.drop_what_gave_up():
                return
            step_s = (progress.stepping_s - stepping_s) / (progress.steps - steps)
            usual_s = usual_s or step_s
            # A diagnosis is too short to meet the end of most epochs.
            is_restarting = progress.restarting_s > LEAST_RESTART_SHARE * progress.stepping_s
            if is_restarting and PERSISTENT.labels[0] not in self.kept.setup.labels:
                self._try(PERSISTENT, "worker-restart", recording)
            unusual = 0 if usual_s / NEW_PACE < step_s < usual_s * NEW_PACE else unusual + 1


def _objection(change: Setup, plain: Measurement) -> str | None:
    if change.fixes.keys() & plain.result.unswitchable:
        return "switching it would compile the model again; whyidle tune can try it"
    epoch_batches = plain.loader.epoch_batches if plain.loader else None
    if len(change.fixes) > 1 and (epoch_batches or math.inf) * plain.call_s > LONGEST_EPOCH_S:
        return "the epochs are too long for persistent workers to matter"
    return None


def _show_gain(entry: Entry) -> proof.Gain:
    pairs, trial = entry.pairs(entry.rounds), entry.trial
    gain = proof.gain_of(pairs)
    trial.speedup, trial.rounds, trial.unit = round(gain.speedup, 3), len(pairs), "steps"
    trial.interval = gain.interval if len(pairs) >= proof.FEWEST_PAIRS else None
    return gain


def _is_worth_a_pair(entry: Entry) -> bool:
    """Other load can delay a proof. While the fix is well ahead, its trial beats giving up."""
    if len(entry.rounds) < MOST_PAIRS:
        return True
    return proof.speedup_of(entry.pairs(entry.rounds)) >= proof.GAIN_NOT_TO_MISS


def _decide(pairs: list[proof.Pair], chance: float) -> Outcome | None:
    """Each pair with a slow fix costs the user time."""
    if len(pairs) > 1 and all(each.log_ratio < math.log(CLEARLY_SLOWER) for each in pairs):
        return "slower"
    return proof.decide_switched(pairs, pairs, chance, is_guess=len(pairs) > MOST_PAIRS / 3)
