"""The checks that come beside speed: the data is still right, and the job learns as well.

Where it can, a running job replays training from one snapshot. Otherwise new starts are compared.
"""

import math

from whyidle.model.plan import Block, Setup
from whyidle.model.tuning import RISKS, Risk, riskiest, within
from whyidle.tune import data_checks, learning, outputs
from whyidle.tune.blocks import LEARNING_S
from whyidle.tune.examination import Entry, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.measurement import Measurement
from whyidle.tune.policy import Policy
from whyidle.tune.runner import Runner

REPLAY_S = 0.4
REPLAY_CALLS_RANGE = (6, 48)
SETTLE_CALLS = 2
HELD_S = 0.3
HELD_CALLS_RANGE = (8, 128)
FEWEST_LEARNING_CALLS = 8

Runs = tuple[Measurement, Measurement, Measurement]  # Two without the change, and one with it.


class Checks:
    def __init__(self, runner: Runner, examined: Examination, policy: Policy) -> None:
        self.learning_s = LEARNING_S
        self.plain_loss: float | None = None
        self.plain_training: Measurement | None = None
        self._runner = runner
        self._examined = examined
        self._policy = policy
        self._can_replay = True
        self._plain_calls: tuple[int, int] | None = None  # To train for, and to hold for.
        self._plain: dict[object, list[list[Measurement]]] = {}

    def objection(self, entry: Entry) -> str | None:
        """Return why a trial must be rejected, if so. Set its risk level, and how it learns."""
        trial, flags = entry.trial, bool(entry.change.flags)
        least = self._policy.least_risk(entry.change) or RISKS[-1]
        if self._policy.is_real_run:  # Its fixes have their level by construction.
            trial.risk = riskiest(self._examined.baseline.risk, least)
            return None
        plain, twin, own = runs = self._runs(entry, least)
        if fault := data_checks.data_fault(*runs):
            return fault
        measured = data_checks.measured_risk(*runs, flags)
        if least == "exact" and measured == "numerics" and own.facts.rewound:
            # An epoch's end may have fallen into one replay and not into the others.
            again = self._runner.run(entry.setup, self._replay(own.result.timed.calls))
            measured = min(measured, data_checks.measured_risk(plain, twin, again, flags))
        risk = riskiest(measured, least)
        trial.risk = riskiest(self._examined.baseline.risk, risk)
        entry.same_batches = data_checks.same_batch_size(plain, own)
        if not within(trial.risk, self._policy.allowed):
            return f"its risk level proved to be {trial.risk}, which --allow rules out"
        if self._examined.diagnosis.result.inference:
            fault = outputs.difference(*runs)
            trial.learns_as_well = None if risk != "optimisation" else fault is None
            return fault
        is_aligned = own.facts.rewound or not own.result.number
        if fault := learning.stops_learning(
            plain, twin, own, is_aligned and risk != "optimisation"
        ):
            return fault
        if risk == "optimisation":
            if entry.unit == "steps":
                return "its work could not be counted, and steps of other sizes cannot be compared"
            self._compare_learning(entry, own)
            trial.learns_as_well = entry.learns_less is None
        return None

    def _runs(self, entry: Entry, least: Risk) -> Runs:
        if not entry.is_switched:
            return (*self.plain_starts(), entry.screening[0][1])
        calls = _clamp(REPLAY_S / entry.plain_call_s, REPLAY_CALLS_RANGE)
        room = self._runner.calls_in_a_start(entry.setup) // 4 - SETTLE_CALLS
        block = self._replay(int(min(calls, room)))
        if block.timed_calls >= REPLAY_CALLS_RANGE[0] and (
            runs := self._replays(entry.setup, [[block], [block]], [block])
        ):
            plain, twin, own = (each[0] for each in runs)
            if self._examined.diagnosis.result.inference:
                if outputs.are_comparable(plain, own):
                    return plain, twin, own
            elif own.facts.rewound or (least != "optimisation" and plain.loader == own.loader):
                return plain, twin, own
        return (*self.plain_starts(), self.start(entry.setup))

    def _replay(self, calls: int, first_batch: int = 0) -> Block:
        return Block(SETTLE_CALLS, calls, checks=True, replay="train", first_batch=first_batch)

    def _replays(
        self, setup: Setup, plain: list[list[Block]], own: list[Block]
    ) -> list[list[Measurement]] | None:
        """Run all these replays in one start, or return None. The plain ones are run only once."""
        runner, baseline = self._runner, self._examined.baseline.setup

        def run(blocks: list[Block], trained: Setup) -> list[Measurement]:
            return [runner.run(baseline if b.replay == "held" else trained, b) for b in blocks]

        def calls(blocks: list[Block]) -> int:
            return sum(each.settle_calls + each.timed_calls for each in blocks)

        key = repr(plain)
        for _ in range(2 * self._can_replay):
            kept = self._plain.get(key)
            is_kept = kept is not None and kept[0][0].start == runner.starts
            runner.make_room(baseline, calls(own) + (0 if is_kept else sum(map(calls, plain))))
            if kept is None or not is_kept or (runner.job and runner.job.is_over):
                try:
                    kept = self._plain[key] = [run(blocks, baseline) for blocks in plain]
                except JobError:
                    self._can_replay = False
                    return None
            runs = [*kept, run(own, setup)]
            if len({each.start for some in runs for each in some}) == 1:
                return runs
        return None

    def start(self, setup: Setup, least_s: float = 0) -> Measurement:
        least_s = max(least_s, LEARNING_S)
        block = self._examined.rhythm.started(self._runner.start_s, least_s, checks=True)
        return self._runner.start(setup, block)

    def plain_starts(self) -> tuple[Measurement, Measurement]:
        """Return two checked starts without the change. The first was timed as a screening is."""
        starts = self._examined.starts
        while len(starts) < 2:
            starts.append(self.start(self._examined.baseline.setup))
        return starts[-1], starts[0]

    def _compare_learning(self, entry: Entry, checked: Measurement) -> None:
        if checked.facts.rewound and self._compare_on_held_batches(entry):
            return
        plain = self.plain_starts()[0]
        own = self.start(entry.setup) if checked.result.number else checked
        # The plain run may end before a large batch has taken more than a step or two.
        if (
            learning.training_s(plain) < FEWEST_LEARNING_CALLS * own.step_s
            and not plain.result.ended
        ):
            plain = self.start(self._examined.baseline.setup, learning.training_s(own))
            self._examined.starts.append(plain)
        self.learning_s = min(learning.training_s(plain), learning.training_s(own))
        self.plain_training, entry.training = plain, own
        self.plain_loss, entry.loss, entry.learns_less = learning.by_training_loss(plain, own)

    def _compare_on_held_batches(self, entry: Entry) -> bool:
        """Train each arm for the same time, and compare held losses. Return False if it cannot."""
        plain_s, own_s = entry.plain_call_s, entry.call_s
        held_calls = _clamp(HELD_S / plain_s, HELD_CALLS_RANGE)
        seconds = max(self.learning_s, FEWEST_LEARNING_CALLS * max(plain_s, own_s))
        room = self._runner.calls_in_a_start(entry.setup) - 3 * (held_calls + 2 * SETTLE_CALLS)
        seconds = min(seconds, room / (2 / plain_s + 1 / own_s))
        if seconds < FEWEST_LEARNING_CALLS * max(plain_s, own_s) * 0.99:
            return False
        if self._plain_calls is None or abs(math.log(seconds / self.learning_s)) > 0.2:
            self.learning_s, self._plain_calls = seconds, (round(seconds / plain_s), held_calls)
        plain_calls, held_calls = self._plain_calls
        held = Block(SETTLE_CALLS, held_calls, checks=True, replay="held")
        batches = entry.screening[0][0].result.batches_per_step
        first = (held_calls + 2 * SETTLE_CALLS) * batches
        second = first + plain_calls * batches
        plain = [[self._replay(plain_calls, each), held] for each in (first, second)]
        own = [self._replay(round(plain_calls * plain_s / own_s), first), held]
        runs = self._replays(entry.setup, plain, own)
        if runs is None:
            return False
        self.plain_training, entry.training = runs[0][0], runs[2][0]
        judged = learning.by_held_loss(runs[0][1], runs[1][1], runs[2][1], self.learning_s)
        self.plain_loss, entry.loss, entry.learns_less = judged
        return True


def _clamp(calls: float, limits: tuple[int, int]) -> int:
    return min(max(math.ceil(calls), limits[0]), limits[1])
