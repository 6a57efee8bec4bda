"""What all the comparisons of a tuning share."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from whyidle.model.tuning import Trial
from whyidle.tune import proof
from whyidle.tune.examination import Baseline, Examination
from whyidle.tune.learning import Learning
from whyidle.tune.runner import Runner


@dataclass
class Tally:
    runner: Runner
    on_run: Callable[[str], None]
    on_result: Callable[[Trial | None], None]
    trials: list[Trial] = field(default_factory=list)
    winners: list[Baseline] = field(default_factory=list)
    examined: list[Examination] = field(default_factory=list)
    proofs: int = 0
    shuffler: random.Random = field(default_factory=random.SystemRandom)

    @property
    def step_s(self) -> float:
        """The plain job's time for a step, with its share of evaluation and saves."""
        first = self.examined[0]
        return first.rhythm.step_s + self.runner.pauses.step_s(
            first.baseline.setup, first.diagnosis
        )

    @property
    def run_s(self) -> float:
        """How long the plain job trains for. It is infinite where that is not known."""
        first, runner = self.examined[0], self.runner
        steps = runner.terms.length.steps or runner.calls_in_a_start(first.baseline.setup)
        return steps * self.step_s if steps > 0 else math.inf

    @property
    def epochs(self) -> float | None:
        steps, epoch_steps = self.runner.terms.length.steps, self.examined[0].diagnosis.epoch_steps
        return steps / epoch_steps if steps and epoch_steps else None

    def state_gain(self, trial: Trial, gain: proof.Gain) -> None:
        """Give a trial its gain, and that of the user's whole run where its length is known."""
        trial.speedup, trial.interval = round(gain.speedup, 3), gain.interval
        if (
            trial.one_off_s
            and (saved_s := self.examined[0].rhythm.step_s * (1 - 1 / gain.speedup)) > 0
        ):
            trial.payback_steps = math.ceil(trial.one_off_s / saved_s)
        if (run_s := self.run_s) < math.inf:
            startup = self.examined[0].report.startup
            compiling_s = startup.parts_s.get("compile", 0) if startup else 0
            own_s = compiling_s + run_s / gain.speedup + (trial.one_off_s or 0)
            trial.run_speedup = round((compiling_s + run_s) / own_s, 3)

    @functools.cached_property
    def learning(self) -> Learning:
        return Learning(self.runner, self.examined, self.on_run)
