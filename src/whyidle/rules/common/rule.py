"""What a rule is, what it is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from whyidle.account import places
from whyidle.account.host_load import HostLoad, load_of
from whyidle.account.lockstep import Lateness
from whyidle.account.machine import GpuView
from whyidle.account.result import Account, LineWeights, Profile
from whyidle.model.cause import Cause
from whyidle.model.control import Control
from whyidle.model.recording import Recording, Run, Settings
from whyidle.model.report import Compute, Evidence, Place, WhatIf
from whyidle.model.timeline import Timeline

LEAST_SHARE = 0.05
# A CPU has nothing to overlap its host work with, so healthy jobs there spend more on it.
LEAST_CPU_SHARE = 0.10
# Without a window, host time may be hidden behind a busy GPU.
LEAST_UNPROFILED_GPU_SHARE = 0.20

CHANGES_LEARNING = "It changes learning, so check the loss."


@dataclass
class Claim:
    message: str
    advice: list[str]
    where: list[Place]
    evidence: Evidence
    # The shares of the ledger that this explains. Later rules see only what is left.
    takes: dict[Cause, float] = field(default_factory=dict)
    # In their place, for a loss that the ledger cannot size.
    estimate: float | None = None
    needless_share: float | None = None  # Of the step: computing that a cure can only shrink.
    fixes: list[str] = field(default_factory=list)
    would_not_help: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)  # For a claim about the machine.
    ranks: list[int] = field(default_factory=list)  # Likewise.
    summary: str | None = None  # In place of the rule's headline.
    # Where a cure saves more than `takes`: the loss has since grown, or slows other work too.
    curable_share: float | None = None
    gain: tuple[float, float] | None = None  # With part of it gone, and with all.


@dataclass
class DeviceContext:
    recording: Recording
    account: Account
    left: dict[Cause, float]
    notes: list[str]
    utilization: float | None  # By the driver's readings.
    blamed: set[tuple[str, int]] = field(default_factory=set)  # The lines of earlier claims.

    def share(self, *causes: Cause) -> float:
        """What no earlier rule has explained."""
        return sum(self.left.get(cause, 0) for cause in causes)

    def loses_real_time(self, share: float) -> bool:
        if not self.account.on_gpu:
            return share >= LEAST_CPU_SHARE
        return share >= (LEAST_SHARE if self.account.profiled else LEAST_UNPROFILED_GPU_SHARE)

    def lines(self, cause: Cause) -> LineWeights:
        return self.account.lines.get(cause, {})

    def where(self, lines: LineWeights) -> list[Place]:
        return places.heaviest(self.recording.stacks, lines)

    def model_call(self) -> list[Place]:
        """Return the line that first ran the model, which only a live run knows."""
        return self.where(dict.fromkeys(self.run.training_stacks[:1] if self.run else (), 1))

    def is_blamed(self, stack: int) -> bool:
        site = self.recording.stacks.site(stack)
        frame = self.recording.stacks.leaf(site) if site >= 0 else None
        return frame is not None and (frame.file, frame.line) in self.blamed

    def setting(self, stack: int) -> list[Place]:
        return places.setting(self.recording.stacks, stack)

    def control(self, fix: str) -> Control | None:
        controls = self.run.controls if self.run else {}
        return controls.get(fix) or controls.get(fix.partition("=")[0])

    def phrase(self, fix: str, otherwise: str) -> str:
        """A fix, as name=value, in the terms of the job's own trainer, flags or source."""
        control = self.control(fix)
        return control.phrase(fix.partition("=")[2] or None) if control else otherwise

    def place_of(self, fix: str) -> list[Place]:
        """Return the line of the user's source that has a fix's setting, if one does."""
        control = self.control(fix)
        if control is None or control.code is None:
            return []
        return [Place(control.file, control.line, control.code, "", "setting")]

    @property
    def load(self) -> HostLoad | None:
        return load_of(self.recording.job, self.account)

    @property
    def run(self) -> Run | None:
        return self.account.process.run

    @property
    def timeline(self) -> Timeline | None:
        return self.account.process.timeline

    @property
    def profile(self) -> Profile:
        return self.account.profile

    @property
    def is_eager(self) -> bool:
        """Whether the job's own Python starts each operator, with no trainer that compiles it."""
        is_graph = self.settings.graph_runtime or (self.timeline and self.timeline.graph_runtime)
        return not (is_graph or self.settings.trainer)

    @property
    def settings(self) -> Settings:
        return self.run.settings if self.run else Settings()


@dataclass
class MachineContext:
    """The whole machine, for the rules that its sensors decide."""

    recording: Recording
    accounts: list[Account]
    views: list[GpuView]
    notes: list[str]

    @property
    def job_views(self) -> list[GpuView]:
        """The GPUs that are, or may be, the job's."""
        return [view for view in self.views if view.used_by_job is not False]

    @property
    def load(self) -> HostLoad | None:
        return load_of(self.recording.job, self.accounts[0]) if self.accounts else None

    def where(self, lines: LineWeights) -> list[Place]:
        return places.heaviest(self.recording.stacks, lines)


@dataclass
class Headroom:
    """What a replay leaves of one device's time, without all that its findings lose."""

    left: float  # This and the next are shares of the time as it was.
    busy: float
    busy_at_most: float | None  # If the host took no time at all.


@dataclass
class Peer:
    """One device, once its own rules have run."""

    account: Account
    places: dict[Cause, list[Place]]
    headroom: Headroom | None
    is_eager: bool
    input_in_graph: bool
    accumulates: bool
    compute: Compute | None = None
    what_if: WhatIf | None = None

    def share(self, cause: Cause) -> float:
        return self.account.share(cause)

    @property
    def step_ns(self) -> float:
        """Of a trace with no steps, its whole span."""
        step_ms, ledger = self.account.throughput.step_ms, self.account.ledger
        return 1e6 * step_ms if step_ms else ledger.span_ns if ledger else 1


@dataclass
class Group:
    """All the devices of a job, for the rules that compare them."""

    peers: list[Peer]
    lateness: Lateness | None
    notes: list[str]


def numbered(views: list[GpuView]) -> str:
    """Such as 'GPUs 1–7', by nvidia-smi's numbers."""
    numbers = [view.gpu.index for view in views]
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"GPUs {numbers[0]}–{numbers[-1]}"
    return f"GPU{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


@dataclass(frozen=True)
class Rule:
    name: str
    headline: str  # Completes "mostly ..."; or, with no `check`, stands alone.
    problem: str
    evidence: str
    remedy: str
    check: Callable[[DeviceContext], Claim | None] | None = None
    # Asked only where `check` has found nothing.
    check_machine: Callable[[MachineContext], Claim | None] | None = None
    check_ranks: Callable[[Group], list[tuple[Peer, Claim]]] | None = None
    needs_replay: bool = False  # Whether it stands only if a replay without it is faster.
    comes_first: bool = False  # Whatever the other findings lose.
    # Rules whose findings are symptoms of this one, and so rank below it.
    outranks: tuple[str, ...] = ()
