"""Trains the job for a stretch of samples, as long as the budget allows, and takes its loss."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from whyidle.model.plan import Block, Setup
from whyidle.tune.examination import Examination
from whyidle.tune.losses import Training
from whyidle.tune.runner import WARM_UP, WARM_UP_CALLS, Runner

# The rest of a run's steps are needed to take the loss.
LONGEST_SHARE, HELD_SHARE = 0.84, 0.1
MOST_HELD_EXAMPLES, HELD_SHARE_OF_EXAMPLES, HELD_SHARE_OF_STRETCH = 8192, 1 / 8, 0.3
# Under this share of a run, a large batch's lag at first would decide the comparison.
LEAST_SHARE_FROM_THE_START = 1 / 3
LONGEST_BRANCH_SHARE = 1 / 8
SHARE_OF_BUDGET = 0.9
PROOF_S = 12.0
CHECKED_SLOWDOWN = 1.3
START_MARGIN_S = 1.0
# Each repeat begins this many batches further into the order of examples.
REPEAT_OFFSET = 13
MOMENT_CALLS = 10  # In these an optimizer gets used to a branch's batches, and no weight moves.


@dataclass
class Stretch:
    runner: Runner
    examined: Examination  # Of the job with its own batches, and any other fixes that have won.
    steps: int  # Of that job.
    run_steps: float
    branches: bool  # Whether recipes are compared from a later point, inside one start.

    @classmethod
    def planned(
        cls, runner: Runner, examined: Examination, arms: int, gain: float, can_branch: bool
    ) -> "Stretch":
        """Plan for two plain runs, and `arms` others that are about `gain` times as fast."""
        diagnosis, setup = examined.diagnosis, examined.baseline.setup
        seen_calls = runner.calls_in_a_start(setup) + WARM_UP_CALLS
        seen_steps = seen_calls * diagnosis.work.steps / diagnosis.result.timed.calls
        run_steps = min(runner.terms.length.steps or math.inf, seen_steps)
        start_s = runner.start_s + START_MARGIN_S
        allowed_s = SHARE_OF_BUDGET * runner.left_s - PROOF_S - 2 * start_s
        step_s = CHECKED_SLOWDOWN * examined.rhythm.step_s * (1 + HELD_SHARE)
        steps = (allowed_s - (2 + arms) * start_s) / step_s / (2 + arms / gain)
        can_branch &= not diagnosis.result.graph_runtime
        branches = can_branch and steps < LEAST_SHARE_FROM_THE_START * run_steps
        if branches:
            steps = (allowed_s - 2 * start_s) / step_s / (3 + arms / gain)
        most = (LONGEST_BRANCH_SHARE if branches else LONGEST_SHARE) * run_steps
        return cls(runner, examined, int(max(min(steps, most), 0)), run_steps, branches)

    @property
    def plain_s(self) -> float:
        return self.steps * self.examined.rhythm.step_s

    @property
    def run_share(self) -> float | None:
        steps = self.steps * (1 + self.branches)
        return round(steps / self.run_steps, 4) if self.run_steps < math.inf else None

    def has_time_for(self, arms: int, gain: float) -> bool:
        """Whether so many more runs would leave time for a proof."""
        start_s = self.runner.start_s + START_MARGIN_S
        arm_s = CHECKED_SLOWDOWN * self.plain_s / gain + start_s * (not self.branches)
        return self.runner.left_s > arms * arm_s + start_s * (1 + self.branches) + PROOF_S

    @property
    def _held_steps(self) -> int:
        """A power of two, so that batches of each doubled size cover the same examples."""
        diagnosis = self.examined.diagnosis
        examples = (diagnosis.loader and diagnosis.loader.examples) or math.inf
        most = min(MOST_HELD_EXAMPLES, HELD_SHARE_OF_EXAMPLES * examples) / self._step_examples
        most = min(most, HELD_SHARE * self.run_steps, HELD_SHARE_OF_STRETCH * self.steps)
        return int(2 ** math.floor(math.log2(max(most, 1))))

    @property
    def _step_examples(self) -> int:
        """On one rank."""
        diagnosis = self.examined.diagnosis
        size = diagnosis.loader and diagnosis.loader.batch_size
        return (
            size * diagnosis.result.batches_per_step
            if size
            else math.ceil(diagnosis.result.samples) or 1
        )

    def _block(self, steps: float, steps_per_call: float, first_batch: int) -> Block:
        calls, held = max(round(steps / steps_per_call), 1), self._held_steps * self._step_examples
        return Block(1, calls, checks=True, first_batch=first_batch, held_examples=held)

    def from_start(self, setup: Setup, ratio: float, repeat: int) -> Training | None:
        """Train a new start as the user would. Return None if the job ends before the stretch."""
        runner, names = self.runner, self.examined.terms_reader.wanted()
        first = runner.start(setup, replace(WARM_UP, checks=True, variables=names))
        per_call = first.work.steps / first.result.timed.calls
        steps = self.steps / ratio - WARM_UP_CALLS * per_call
        block = self._block(steps, per_call, REPEAT_OFFSET * repeat)
        trained = runner.go_on(setup, replace(block, settle_calls=0, replay="continued"))
        block = self._block(self._held_steps / ratio, per_call, REPEAT_OFFSET * repeat)
        held = trained and runner.go_on(setup, replace(block, replay="held"))
        return Training(first, trained, held) if trained and held else None

    def branch(self, setup: Setup, ratio: float, repeat: int, is_first: bool) -> Training | None:
        """Train from the later point, which the first branch sets where the job then is."""
        diagnosis, plain = self.examined.diagnosis, self.examined.baseline.setup
        per_call = diagnosis.work.steps / diagnosis.result.timed.calls
        first_batch = (
            (1 + repeat) * (self.steps + REPEAT_OFFSET) * diagnosis.result.batches_per_step
        )
        block = replace(self._block(self.steps / ratio, per_call, first_batch), replay="train")
        trained = self.runner.go_on(
            setup, replace(block, settle_calls=MOMENT_CALLS, moves_snapshot=is_first)
        )
        block = replace(self._block(self._held_steps, per_call, 0), replay="held")
        held = trained and self.runner.go_on(plain, block)
        # The plain job's own batches give these losses, so they need no common scale.
        return Training(held, trained, held) if trained and held and trained.facts.rewound else None
