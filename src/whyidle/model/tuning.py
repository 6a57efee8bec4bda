"""The result of tune, field for field as its JSON has it."""

from typing import Literal

import msgspec

from whyidle.model.report import Finding, Report
from whyidle.model.terms import RunLength

Risk = Literal["exact", "numerics", "optimisation"]
RISKS: tuple[Risk, ...] = ("exact", "numerics", "optimisation")
RISK_MEANINGS = {
    "exact": "the same batches and the same arithmetic",
    "numerics": "may change rounding, random draws or order",
    "optimisation": "other batches, so learning may differ",
}
Outcome = Literal["faster", "no-difference", "slower", "rejected", "failed"]
SCREENED = "screened only"  # The reason of a trial that was not taken further.
Unit = Literal["tokens", "samples", "steps"]


def riskiest(*risks: Risk) -> Risk:
    return max(risks, key=RISKS.index, default="exact")


def within(risk: Risk, allowed: Risk) -> bool:
    return RISKS.index(risk) <= RISKS.index(allowed)


class Trial(msgspec.Struct):
    fixes: list[str]
    risk: Risk
    outcome: Outcome
    speedup: float | None = None
    interval: tuple[float, float] | None = None  # Absent with fewer than three rounds.
    reason: str | None = None
    # The fixes that the other arm had. A faster trial is always stated against the plain job.
    against: list[str] = []
    rounds: int = 0
    rate_per_s: float | None = None
    # Whether the loss after as many samples is no worse; for the class `optimisation` only.
    learns_as_well: bool | None = None
    one_off_s: float | None = None
    payback_steps: int | None = None
    predicted: tuple[float, float] | None = None  # By the finding that called for it.
    unit: Unit | None = None  # That both arms' work was counted in.
    proven_at_s: float | None = None  # From the tuning's start.
    loss: float | None = None  # On examples that were set aside, after `run_share` of the run.
    plain_loss: float | None = None
    run_share: float | None = None
    update_ratio: float | None = None  # That all which is counted in updates is divided by.
    run_speedup: float | None = None  # Of the whole run, with its one-off costs.

    @property
    def learns_less(self) -> bool:
        """Whether its loss was compared, and is worse."""
        return self.learns_as_well is False and self.plain_loss is not None


class CurvePoint(msgspec.Struct):
    fix: str
    batch_size: float | None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    peak_memory_bytes: int | None = None
    loss: float | None = None  # After the curve's `equal_samples`.
    failure: str | None = None
    learns_as_well: bool | None = None


class BatchCurve(msgspec.Struct):
    points: list[CurvePoint]
    recommended: str
    equal_time_s: float  # That the plain job takes for `equal_samples`.
    memory_of: Literal["gpu", "process"]
    equal_samples: int | None = None


class LossCurve(msgspec.Struct):
    label: str
    at_s: list[float]  # At the run's steady pace.
    losses: list[float | None]
    samples: list[int] = []  # Trained on by each of those times.


class Edit(msgspec.Struct):
    fixes: list[str]
    advice: str
    file: str | None = None
    line: int | None = None
    before: str | None = None
    after: str | None = None
    in_patch: bool = False


class Tuning(Report, kw_only=True):
    """The plain job's diagnosis, and what was tried."""

    unit: Unit
    trials: list[Trial]
    best: Trial | None
    best_by_risk: dict[Risk, Trial | None]
    batch_curve: BatchCurve | None
    edits: list[Edit]
    rewrites: list[Finding]  # What is left, that no trial cured.
    protection: str
    elapsed_s: float
    loss_curves: list[LossCurve] = msgspec.field(default_factory=list)
    confirmed: bool = False  # Whether `best` has run from the start, as `run --apply` runs it.
    untried: list[str] = msgspec.field(default_factory=list)  # For want of time.
    starts: int | None = None
    start_s: float | None = None  # Until the job's first step.
    patch: str | None = None  # The edits, as a unified diff.
    run_length: RunLength | None = None


class AutoRun(Tuning, kw_only=True):
    """A run that was tuned as it trained. Its `best` was in force at the end."""

    saved_s: float | None = None  # An estimate, from the proven gains.
