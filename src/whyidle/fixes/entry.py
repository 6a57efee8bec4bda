"""What the entry of a fix holds. Its switch is in the probe."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from whyidle.model.plan import Setup
from whyidle.model.recording import Settings
from whyidle.model.report import Finding
from whyidle.model.terms import JobTerms
from whyidle.model.trial import TrainingLoader
from whyidle.model.tuning import Risk


@dataclass
class Candidate:
    """Alternatives for one purpose. With `doubles`, the first is doubled for as long as it pays."""

    changes: list[Setup]
    source: Literal["finding", "guess", "user"] = "guess"
    doubles: str | None = None
    predicted: tuple[float, float] | None = None
    # Added to the best of them, if that falls short of the prediction.
    partner: Setup | None = None
    rule: str | None = None  # Of the finding that called for it.
    saving: float = 0.1  # The share of the job's time that it is likely to save.

    @property
    def name(self) -> str:
        return self.doubles or " ".join(self.changes[0].labels)


def one_of(name: str, *values: object, doubles: bool = False) -> Candidate:
    changes = [Setup({name: str(value)}) for value in values]
    return Candidate(changes, doubles=name if doubles else None)


@dataclass(frozen=True)
class Job:
    """What an entry may ask of the job as it is."""

    settings: Settings
    loader: TrainingLoader | None
    on_gpu: bool
    step_s: float
    restart_share: float  # Of the time, in starting workers.
    cores: float  # For each process.
    operators: list[str]
    rules: list[str]  # Of its findings.
    terms: JobTerms
    most_batch_ratio: float  # That memory has room for.
    may_have_pictures: bool
    optimizer_share: float  # This and the next two are shares of the job's time.
    convolution_share: float
    overhead_share: float  # Dispatch and Python, which a larger batch spreads.

    @property
    def threads(self) -> int:
        return self.settings.threads or 1

    @property
    def workers(self) -> int:
        return self.loader.workers if self.loader else 0


@dataclass(frozen=True)
class HandEdit:
    """How to make the change in the source. `{value}` in the advice is filled in."""

    advice: str | dict[str, str] = ""  # Perhaps by value.
    # If it is one argument of a call: how the callee's name ends, and which argument.
    callee: str = ""
    keyword: str = ""
    position: int | None = None
    clashes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By value: others to drop.
    literal: str | None = None  # That argument, if it is not the fix's value.
    removes_call: bool = False
    statement: str = ""  # To put after the imports, where there is no such call.
    caveat: str = ""  # What the fix guards against, and the edit does not.


@dataclass(frozen=True)
class Fix:
    name: str
    least_risk: Risk
    edits: dict[str, HandEdit]  # For each framework or trainer that has its switch.
    values: tuple[str, ...] = ()  # With none, a whole number.
    least: int = 1
    is_factor: bool = False  # Its value is then any positive number.
    # The level at which `run --auto` may try it. Nothing is replayed there to measure a lower one.
    online: Risk | None = None
    offline_values: tuple[str, ...] = ()  # That `run --auto` must never try.
    resizes_batches: bool = False
    needs_memory: bool = False  # So that it must be seen to leave room.
    reaches_evaluation: bool = False
    fills_first: bool = False  # So that its gain begins in the second epoch.
    start_s: float = 0  # How long it may keep a job from its first steps.
    # What to try where a finding names it with a value, if not just that value.
    search: Callable[[Job, str, Finding], Candidate] | None = None
    # What to try for a finding that does not name it, and what to try with no finding at all.
    for_finding: Callable[[Job, Finding], Iterable[Candidate]] = lambda job, finding: ()
    guess: Callable[[Job], Candidate | Literal[False] | None] = lambda job: None
    # The share of the job's time that it is likely to save. None leaves that to its finding.
    saving: Callable[[Job], float | None] = lambda job: None

    def online_risk(self, value: str) -> Risk | None:
        return None if value in self.offline_values else self.online
