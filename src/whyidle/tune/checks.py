"""The checks that come beside speed: the data is still right, and the job still learns.

Where it can, a running job replays training from one snapshot. Otherwise new starts are compared.
"""

import math

from msgspec.structs import replace

from whyidle.fixes import FIXES
from whyidle.model.plan import Block, Setup
from whyidle.model.tuning import RISKS, Risk, riskiest, within
from whyidle.tune import data_checks, losses, memory, outputs
from whyidle.tune.blocks import CHECKED_S
from whyidle.tune.examination import Entry, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.measurement import Measurement
from whyidle.tune.policy import Policy
from whyidle.tune.runner import Runner

REPLAY_S = 0.4
REPLAY_CALLS_RANGE = (6, 48)
SETTLE_CALLS = 2
SPARE_MEMORY = 1.3

Runs = tuple[Measurement, Measurement, Measurement]  # Two without the change, and one with it.


class Checks:
    def __init__(self, runner: Runner, examined: Examination, policy: Policy) -> None:
        self._runner = runner
        self._examined = examined
        self._policy = policy
        self._can_replay = True
        self._plain: dict[int, list[Measurement]] = {}  # Replays, by their calls.

    def objection(self, entry: Entry) -> str | None:
        """Return why a trial must be rejected, if so. Set its risk level."""
        trial, flags = entry.trial, bool(entry.change.flags)
        least = self._policy.least_risk(entry.change) or RISKS[-1]
        if self._policy.is_real_run:  # Its fixes have their level by construction.
            trial.risk = riskiest(self._examined.baseline.risk, least)
            return None
        latest = entry.latest if any(FIXES[n].needs_memory for n in entry.change.fixes) else None
        if latest and memory.most_batch_ratio(self._examined, latest) < SPARE_MEMORY:
            return "it would leave too little memory for the longest batch"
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
        if fault := losses.stops_learning(plain, twin, own, is_aligned and risk != "optimisation"):
            return fault
        entry.changes_learning = risk == "optimisation"
        if entry.changes_learning and entry.unit == "steps":
            return "its work could not be counted, and steps of other sizes cannot be compared"
        return None

    def _runs(self, entry: Entry, least: Risk) -> Runs:
        if not entry.is_switched:
            return (*self.plain_starts(), entry.screening[0][1])
        calls = _clamp(REPLAY_S / entry.plain_call_s, REPLAY_CALLS_RANGE)
        room = self._runner.calls_in_a_start(entry.setup) // 4 - SETTLE_CALLS
        block = self._replay(int(min(calls, room)))
        if block.timed_calls >= REPLAY_CALLS_RANGE[0] and (
            runs := self._replays(entry.setup, block)
        ):
            plain, twin, own = runs
            if self._examined.diagnosis.result.inference:
                if outputs.are_comparable(plain, own):
                    return plain, twin, own
            elif own.facts.rewound or (least != "optimisation" and plain.loader == own.loader):
                return plain, twin, own
        return (*self.plain_starts(), self.start(entry.setup))

    def _replay(self, calls: int) -> Block:
        return Block(SETTLE_CALLS, calls, checks=True, replay="train")

    def _replays(self, setup: Setup, block: Block) -> list[Measurement] | None:
        """Replay twice without a change and once with it, in one start, or return None."""
        runner, baseline = self._runner, self._examined.baseline.setup
        calls = block.settle_calls + block.timed_calls
        for _ in range(2 * self._can_replay):
            kept = self._plain.get(calls)
            is_kept = kept is not None and kept[0].start == runner.start_number
            runner.make_room(baseline, calls * (1 if is_kept else 3))
            if kept is None or kept[0].start != runner.start_number:
                try:
                    kept = self._plain[calls] = [runner.run(baseline, block) for _ in range(2)]
                except JobError:
                    self._can_replay = False
                    return None
            runs = [*kept, runner.run(setup, block)]
            if len({each.start for each in runs}) == 1:
                return runs
        return None

    def start(self, setup: Setup) -> Measurement:
        """Check a new start, which then waits in case it is wanted for a proof."""
        block = self._examined.rhythm.started(self._runner.start_s, CHECKED_S, checks=True)
        return self._runner.start(setup, replace(block, takes_turns=True))

    def plain_starts(self) -> tuple[Measurement, Measurement]:
        """Return two checked starts without the change. The first was timed as a screening is."""
        starts = self._examined.starts
        while len(starts) < 2:
            starts.append(self.start(self._examined.baseline.setup))
        return starts[-1], starts[0]


def _clamp(calls: float, limits: tuple[int, int]) -> int:
    return min(max(math.ceil(calls), limits[0]), limits[1])
