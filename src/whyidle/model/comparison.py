"""The result of compare, field for field as its JSON has it."""

from typing import Literal

import msgspec

from whyidle.model.report import Finding, Report, Throughput
from whyidle.model.tuning import Outcome, Unit

Results = Literal["identical", "close", "different"]
Differing = Literal[
    "batches", "size", "order", "draws", "losses", "weights", "optimizer", "outputs", "length"
]


class Difference(msgspec.Struct):
    step: int  # Counted from 1.
    what: Differing
    message: str
    rank: int = 0


class Learning(msgspec.Struct):
    """Losses after the same samples, on examples that were set aside where that is possible."""

    before_losses: list[float]  # Of runs that differ in their order and their random draws.
    after_loss: float | None  # None if it diverged.
    steps: int  # Of the earlier version.
    learns_as_well: bool


class PhaseChange(msgspec.Struct):
    name: str
    per: Literal["step", "run"]  # A step is the work of one of the earlier version's.
    before_ms: float
    after_ms: float
    speedup: float | None = None
    interval: tuple[float, float] | None = None


class CauseChange(msgspec.Struct):
    cause: str
    before_ms: float | None  # For the work of one of the earlier run's steps.
    after_ms: float | None


class LineChange(msgspec.Struct):
    """A line that causes are charged to, as the later version has it if that still does."""

    file: str
    line: int
    code: str
    before_ms: float | None
    after_ms: float | None


class Comparison(msgspec.Struct, kw_only=True):
    schema: int = 1
    outcome: Outcome
    speedup: float | None
    interval: tuple[float, float] | None
    summary: str
    unit: Unit
    before: Throughput
    after: Throughput
    verdicts: tuple[str, str]
    causes: list[CauseChange]
    notes: list[str]
    devices: tuple[int, int] | None = None
    # The speed-up over the growth in devices, where they differ.
    scaling_efficiency: float | None = None
    names: tuple[str, str] = ("before", "after")
    runs: tuple[int, int] = (1, 1)  # That were timed.
    phases: list[PhaseChange] = []
    lines: list[LineChange] = []
    first_finding: Finding | None = None  # Of the later version.
    # The rest is of live jobs only.
    results: Results | None = None
    first_difference: Difference | None = None
    compared_steps: int | None = None
    learning: Learning | None = None
    run_speedup: float | None = None  # Of the whole run with its start-up, if its length is known.
    not_reached: list[str] = []


Result = Report | Comparison
