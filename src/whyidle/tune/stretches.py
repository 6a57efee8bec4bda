"""Trains the job for a stretch of samples, as long as the budget allows, and takes its loss."""

import math

from msgspec.structs import replace

from whyidle.model.plan import Block, Setup
from whyidle.tune.examination import Examination
from whyidle.tune.losses import Training
from whyidle.tune.measurement import Measurement
from whyidle.tune.runner import WARM_UP, WARM_UP_CALLS, Runner

# The rest of a run's steps are needed to take the loss.
LONGEST_SHARE, HELD_SHARE = 0.84, 0.1
MOST_HELD_EXAMPLES, HELD_SHARE_OF_EXAMPLES, HELD_SHARE_OF_STRETCH = 8192, 1 / 8, 0.2
# Under this share of a run, a large batch's lag at first would decide the comparison.
LEAST_SHARE_FROM_THE_START = 1 / 3
LONGEST_BRANCH_SHARE = 1 / 8
SHARE_OF_BUDGET = 0.9
STARTS_SHARE = 0.6
PROOF_S = 12.0
SLOWDOWN = 1.4  # By the checks, and by taking the loss.
START_MARGIN_S = 1.0
LOOKS_AT_THE_CLOCK = 100
# Each repeat begins this many batches further into the order of examples.
REPEAT_OFFSET = 13
MOMENT_CALLS = 10  # In these an optimizer gets used to a branch's batches, and no weight moves.


class Stretch:
    def __init__(
        self, runner: Runner, examined: Examination, arms: int, gain: float, can_branch: bool
    ) -> None:
        """Plan for two plain runs, and `arms` others that are about `gain` times as fast.

        `examined` is of the job with its own batches, and any other fixes that have won.
        """
        self.runner, self.examined = runner, examined
        diagnosis = examined.diagnosis
        self._per_call = diagnosis.work.steps / diagnosis.result.timed.calls
        seen_calls = runner.calls_in_a_start(examined.baseline.setup) + WARM_UP_CALLS
        self.run_steps = min(runner.terms.length.steps or math.inf, seen_calls * self._per_call)
        self.step_s = examined.rhythm.step_s
        self._can_branch = can_branch and not diagnosis.result.graph_runtime
        # Where the starts would take most of the budget, fewer recipes are compared.
        affordable = STARTS_SHARE * runner.left_s / (runner.start_s + START_MARGIN_S) - 3
        arms = self._arms = arms if self._can_branch else min(arms, max(int(affordable), 2))
        self._gain = gain
        self.steps = self._affordable(2 + arms / gain, 3 + arms, LONGEST_SHARE)  # From the start.
        self.branch_steps = 0  # If recipes are compared from a later point, inside one start.
        if self._is_short():
            self.steps = self.branch_steps = self._affordable_branch(plain_runs=3)
        self._held_for_steps = self.steps

    @property
    def _held_steps(self) -> int:
        """A power of two, so that batches of each doubled size cover the same examples."""
        loader = self.examined.diagnosis.loader
        examples = (loader.examples if loader else None) or math.inf
        most = min(MOST_HELD_EXAMPLES, HELD_SHARE_OF_EXAMPLES * examples) / self._step_examples
        most = min(most, HELD_SHARE * self.run_steps, HELD_SHARE_OF_STRETCH * self._held_for_steps)
        return int(2 ** math.floor(math.log2(max(most, 1))))

    @property
    def _step_examples(self) -> int:
        """On one rank."""
        loader, result = self.examined.diagnosis.loader, self.examined.diagnosis.result
        size = loader.batch_size if loader else None
        return size * result.batches_per_step if size else max(round(result.samples), 1)

    def _affordable_branch(self, plain_runs: int) -> int:
        # Every branch's loss is taken at the plain job's pace.
        others = self._arms * (1 / self._gain + HELD_SHARE_OF_STRETCH / SLOWDOWN)
        return self._affordable(plain_runs + others, plain_runs - 1, LONGEST_BRANCH_SHARE)

    def _affordable(self, plain_runs: float, starts: int, most_share: float) -> int:
        start_s = self.runner.start_s + START_MARGIN_S
        allowed_s = SHARE_OF_BUDGET * self.runner.left_s - PROOF_S - starts * start_s
        steps = allowed_s / (SLOWDOWN * self.step_s) / plain_runs
        return int(max(min(steps, most_share * self.run_steps), 0))

    def _is_short(self) -> bool:
        return self._can_branch and self.steps < LEAST_SHARE_FROM_THE_START * self.run_steps

    @property
    def compared_steps(self) -> int:
        return self.branch_steps or self.steps

    @property
    def run_share(self) -> float | None:
        steps = self.steps + self.branch_steps
        return round(steps / self.run_steps, 4) if self.run_steps < math.inf else None

    def has_time_for(self, arms: int, gain: float) -> bool:
        """Whether so many more runs would leave time for a proof."""
        start_s = self.runner.start_s + START_MARGIN_S
        held_s = self._held_steps * self.step_s
        arm_s = self.compared_steps * self.step_s / gain
        arm_s += held_s if self.branch_steps else start_s + held_s / gain
        return self.runner.left_s > arms * arm_s + start_s + PROOF_S

    def _block(self, steps: float, steps_per_call: float, first_batch: int) -> Block:
        calls, held = max(round(steps / steps_per_call), 1), self._held_steps * self._step_examples
        return Block(1, calls, checks=True, first_batch=first_batch, held_examples=held)

    def from_start(
        self, setup: Setup, ratio: float, repeat: int, is_first: bool = False
    ) -> Training | None:
        """Train a new start as the user would. Return None if the job ends before the stretch.

        The first plain run stops when its planned time is up, and the stretch then ends there.
        """
        runner, names = self.runner, self.examined.terms_reader.wanted
        first = runner.start(setup, replace(WARM_UP, checks=True, variables=names))
        per_call = first.work.steps / first.result.timed.calls
        steps = self.steps / ratio - WARM_UP_CALLS * per_call
        block = self._block(steps, per_call, REPEAT_OFFSET * repeat)
        if is_first:
            calls = math.ceil(block.timed_calls / LOOKS_AT_THE_CLOCK)
            most_s, most_calls = SLOWDOWN * steps * self.step_s, block.timed_calls // calls * calls
            block = replace(block, timed_calls=calls, least_s=most_s, most_calls=most_calls)
        trained = runner.go_on(setup, replace(block, settle_calls=0, replay="continued"))
        if trained is None:
            return None
        if is_first:
            self._plan_again(trained)
        # Under a budget of tokens, the examples that were set aside keep the job's own batch size.
        steps = self._held_steps / (1 if "max_tokens" in setup.fixes else ratio)
        block = self._block(steps, per_call, REPEAT_OFFSET * repeat)
        held = runner.go_on(setup, replace(block, replay="held"))
        return Training(first, trained, held) if held else None

    def _plan_again(self, trained: Measurement) -> None:
        self.steps = round(trained.work.steps + WARM_UP_CALLS * self._per_call)
        self.step_s = (trained.timed_s + trained.paused_s) / trained.work.steps
        self._can_branch &= trained.facts.rewound
        self.branch_steps = min(self._affordable_branch(2), self.steps) if self._is_short() else 0
        self._held_for_steps = self.compared_steps

    def branch(self, setup: Setup, ratio: float, repeat: int, is_first: bool) -> Training | None:
        """Train from the later point, which the first branch sets where the job then is."""
        batches = self.examined.diagnosis.result.batches_per_step
        first_batch = (self.steps + repeat * self.branch_steps + REPEAT_OFFSET) * batches
        block = self._block(self.branch_steps / ratio, self._per_call, first_batch)
        block = replace(block, replay="train", settle_calls=MOMENT_CALLS, moves_snapshot=is_first)
        trained = self.runner.go_on(setup, block)
        block = replace(self._block(self._held_steps, self._per_call, 0), replay="held")
        held = self.runner.go_on(self.examined.baseline.setup, block) if trained else None
        # The plain job's own batches give these losses, so they need no common scale.
        return Training(held, trained, held) if trained and held and trained.facts.rewound else None
