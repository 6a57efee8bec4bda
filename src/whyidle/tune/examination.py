"""A proven way to run the job, its diagnosis, and a change that is tried against it."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from whyidle.diagnose.verdict import diagnose
from whyidle.model.plan import Setup
from whyidle.model.recording import Recording, Run
from whyidle.model.report import Place, Report
from whyidle.model.tuning import Outcome, Risk, Trial, Unit
from whyidle.readers.terms import TermsReader
from whyidle.tune.blocks import Rhythm, rhythm_of
from whyidle.tune.losses import Training
from whyidle.tune.measurement import Measurement
from whyidle.tune.proof import Design, Gain, Pair, chance_gap, speedup_of
from whyidle.tune.work import common_unit, total


@dataclass(eq=False)
class Entry:
    change: Setup
    setup: Setup
    trial: Trial
    is_switched: bool
    against: Setup
    # Each is a block without the change and one with it.
    screening: list[tuple[Measurement, Measurement]] = field(default_factory=list)
    rounds: list[tuple[Measurement, Measurement]] = field(default_factory=list)
    latest: Measurement | None = None
    takes_turns: bool = False  # In its rounds, as a job of its own beside the other arm's.
    lines: dict[str, list[Place]] = field(default_factory=dict)
    spans_pauses: bool = False  # Whether each block is timed with one evaluation or rollout.
    is_checked: bool = False
    same_batches: bool = True
    changes_learning: bool = False
    is_judged: bool = False
    is_confirmed: bool = False
    is_below_one_that_kept_up: bool = False  # Among the sizes of a batch.
    has_smaller_size: bool = False  # To fall back on, while no size has kept up.
    training: Training | None = None  # The run that its learning was judged by.
    from_start: Training | None = None  # Its latest run as the user would make it.
    learns_less: str | None = None
    half_recipe: str | None = None  # Why the user could not follow all of it.

    def note_learning(self, learns_less: str | None) -> None:
        self.learns_less, self.trial.learns_as_well = learns_less, learns_less is None

    def adopt(self, recipe: Setup) -> None:
        """Take on the learning rate and the counts that go with its batches."""
        rate = {name: value for name, value in recipe.fixes.items() if name == "lr_scale"}
        self.setup, self.change = recipe, self.change.plus(Setup(rate))
        self.trial.fixes = recipe.labels
        self.trial.update_ratio = recipe.update_ratio if recipe.update_ratio != 1 else None

    @property
    def design(self) -> Design:
        return "switched" if self.is_switched else "turns" if self.takes_turns else "starts"

    @property
    def luck(self) -> float:
        """How much of its gain the luck of two processes that took turns would explain."""
        arms = (
            [(n.timed_s, n.result.timed) for n in arm] for arm in zip(*self.rounds, strict=True)
        )
        return chance_gap(*arms) if self.takes_turns and self.rounds else 0

    @property
    def is_out(self) -> bool:
        return self.trial.outcome in ("failed", "rejected")

    def drop(self, outcome: Outcome, reason: str | None) -> None:
        trial = self.trial
        trial.outcome, trial.reason, trial.speedup, trial.interval = outcome, reason, None, None

    @property
    def unit(self) -> Unit:
        arms = zip(*self.screening, *self.rounds, strict=True)
        return common_unit(*(total(block.work for block in arm) for arm in arms))

    def pairs(self, blocks: list[tuple[Measurement, Measurement]]) -> list[Pair]:
        unit = self.unit

        def figures(block: Measurement) -> tuple[float, float]:
            return block.work.in_unit(unit), block.timed_s + block.paused_s * self.spans_pauses

        return [Pair(*figures(plain), *figures(own)) for plain, own in blocks]

    @property
    def ratio(self) -> float:
        """The speed-up in its screening, without the pauses that its blocks do not span."""
        return 0 if self.is_out or not self.screening else speedup_of(self.pairs(self.screening))

    @property
    def step_s(self) -> float:
        return self.call_s * self._mean(1, lambda each: each.result.timed.calls / each.work.steps)

    @property
    def call_s(self) -> float:
        return self._mean(1, lambda each: each.call_s)

    @property
    def plain_call_s(self) -> float:
        return self._mean(0, lambda each: each.call_s)

    def _mean(self, arm: int, of: Callable[[Measurement], float]) -> float:
        return statistics.fmean(of(pair[arm]) for pair in (*self.screening, *self.rounds))


@dataclass
class Baseline:
    """A proven way to run the job. At first that is the plain job."""

    setup: Setup
    risk: Risk = "exact"
    gain: Gain = field(default_factory=Gain)
    entry: Entry | None = None
    parent: "Baseline | None" = None  # That it was proven against.
    rule: str | None = None  # Of the finding that called for it.
    against_plain: Entry | None = None  # If all its fixes were also timed against the plain job.

    @property
    def trial(self) -> Trial | None:
        return self.entry.trial if self.entry else None


@dataclass
class Examination:
    baseline: Baseline
    report: Report
    recording: Recording
    run: Run
    diagnosis: Measurement
    rhythm: Rhythm
    starts: list[Measurement] = field(default_factory=list)  # Checked from their first step.

    @functools.cached_property
    def terms_reader(self) -> TermsReader:
        return TermsReader(self.run, self.recording.stacks)

    @property
    def on_gpu(self) -> bool:
        return self.run.settings.device not in (None, "cpu")


def examination_of(baseline: Baseline, recording: Recording, diagnosis: Measurement) -> Examination:
    run = recording.leading_run
    assert run is not None
    report, rhythm = diagnose(recording), rhythm_of(run, diagnosis)
    return Examination(baseline, report, recording, run, diagnosis, rhythm)
