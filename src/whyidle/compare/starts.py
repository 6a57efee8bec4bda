"""One start of one version of the job, with the times and the fingerprints of its turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from whyidle.compare.history import History
from whyidle.model.plan import Block, Plan, Setup
from whyidle.model.trial import Totals
from whyidle.sandbox.revision import Revision
from whyidle.sandbox.workspace import Workspace
from whyidle.tune.measurement import Measurement
from whyidle.tune.runner import Runner
from whyidle.tune.sandboxed import SandboxLauncher
from whyidle.tune.work import Work

OLD, NEW = (Setup(flags={"version": each}) for each in ("old", "new"))
FULL_PRECISION = Setup(flags={"precision": "full"})
# After a first block of two. The weights are compared by how far they move in these.
WARM_UP_CALLS = 3


class Version(NamedTuple):
    name: str
    command: Sequence[str]
    revision: Revision | None = None


class VersionLauncher(SandboxLauncher):
    def __init__(self, old: Version, new: Version, workspace: Workspace) -> None:
        super().__init__(new.command, workspace)
        self._old, self._new = old, new

    def version_for(self, applied: Setup) -> tuple[Sequence[str], Revision | None, str]:
        version = self._old if is_old(applied) else self._new
        return version.command, version.revision, applied.flags["version"]

    def plan_for(self, applied: Setup) -> Plan:
        return replace(super().plan_for(applied), full_precision=_has_full_precision(applied))


def is_old(setup: Setup) -> bool:
    return OLD.labels[0] in setup.labels


def _has_full_precision(setup: Setup) -> bool:
    return FULL_PRECISION.labels[0] in setup.labels


class Turn(NamedTuple):
    last_step: int
    work: Work
    took_s: float
    totals: Totals


@dataclass
class Start:
    runner: Runner
    setup: Setup
    latest: Measurement = field(init=False)
    startup_s: float = 0  # With the first few steps.
    ending_s: float | None = None  # From the last step to the exit, once it has ended.
    steps: int = 0
    turns: list[Turn] = field(default_factory=list)
    ranks: dict[int, History] = field(default_factory=dict)

    def __post_init__(self) -> None:
        runner, began_s = self.runner, self.runner.elapsed_s
        first = Block(1, 1, fingerprints=True, takes_turns=True)
        self.latest = runner.start(self.setup, first)
        self._note_results()
        self.take_turn(WARM_UP_CALLS)
        self.turns, self.startup_s = [], runner.elapsed_s - began_s

    @property
    def has_ended(self) -> bool:
        return self.ending_s is not None

    @property
    def steps_per_call(self) -> float:
        return self.latest.work.steps / self.latest.result.timed.calls

    @property
    def has_low_precision(self) -> bool:
        return any(each.has_low_precision for each in self.ranks.values())

    def run_to(self, step: float) -> None:
        self.take_turn(max(round((step - self.steps) / self.steps_per_call), 1))

    def take_turn(self, calls: int) -> None:
        runner, began_s = self.runner, self.runner.elapsed_s
        if self.has_ended or not runner.turn_to(self.setup):
            self.ending_s = self.ending_s or 0
            return
        block = Block(0, calls, fingerprints=True, takes_turns=True)
        measured, took_s = runner.go_on(self.setup, block, may_end=True), 0.0
        self._note_results()
        if measured:
            result, self.latest = measured.result, measured
            # A GPU goes on computing while the host keeps fingerprints.
            probe_ns = result.timed.probe_ns * (result.allocated_bytes is None)
            took_s = max(result.took_ns - probe_ns, result.took_ns / 10, 1) / 1e9
            self.turns.append(Turn(self.steps, measured.work, took_s, result.timed))
        if runner.start_number is None:
            self.ending_s = runner.elapsed_s - began_s - took_s
            for history in self.ranks.values():
                history.has_ended = True

    def _note_results(self) -> None:
        results = self.runner.results
        self.steps = results[0].steps_so_far if results else self.steps
        for result in results:
            empty = History(holds_full_precision=_has_full_precision(self.setup))
            self.ranks.setdefault(result.rank, empty).add(result)
