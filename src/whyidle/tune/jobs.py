"""What the search needs of a running job, whether that is sandboxed or the user's real run."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Protocol

import msgspec

from whyidle.account import places
from whyidle.collect.progress import Progress
from whyidle.model.plan import Block, Setup
from whyidle.model.report import Place
from whyidle.model.stacks import Stacks
from whyidle.model.trial import BatchRead, BlockResult
from whyidle.probe.core import records
from whyidle.readers.journal import Edit, Journal
from whyidle.tune.examination import Baseline, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.measurement import Measurement

_PLACES = tuple(b'["%b"' % kind for kind in (b"Process", b"Frame", b"Stack", b"FixState"))


class RunningJob(Protocol):
    applied: Setup  # From its start.
    calls: int
    start_s: float | None  # Until its first step.
    longest_step_s: float
    is_over: bool

    @property
    def switched_off(self) -> dict[str, str | None]:
        """When and why each fix gave up, by its label."""

    def order(self, block: Block) -> None: ...

    def results(
        self, block: Block, patience_s: float, until_s: float
    ) -> tuple[list[BlockResult], list[BatchRead]]:
        """Wait for each rank's result of the latest order. There are none if the job has ended."""

    def examine(self, baseline: Baseline, diagnosis: Measurement) -> Examination:
        """Diagnose the steps since the latest diagnosis began."""

    def lines_of_fixes(self) -> dict[str, list[Place]]: ...

    def close(self) -> object: ...


class Launcher(Protocol):
    def now_s(self) -> float: ...

    def start(self, applied: Setup, first: Block, harmless: Collection[str]) -> RunningJob:
        """Have a job run its first block. `harmless` lists incidents that other starts survived."""

    def incidents(self) -> list[str]:
        """Return what the protection has done to the latest start."""

    def failure(self, reason: str) -> JobError: ...


def write_order(folder: Path, number: int, block: Block | None) -> None:
    """Hand the job its next block or, with None, tell it to stop."""
    (draft := folder / "order").write_bytes(msgspec.json.encode(block))
    draft.rename(folder / f"order-{number}")


def lines_of_fixes(progress: Progress, edit: Edit = iter) -> dict[str, list[Place]]:
    """Return where an edit by hand would make each fix that the job has had."""

    def chosen(lines: Iterable[bytes]) -> Iterable[bytes]:
        return edit(line for line in lines if line.startswith(_PLACES))

    stacks = Stacks()
    journals = [Journal(path, stacks, chosen) for path in progress.trainers]
    states = [(state, each) for each in journals for state in each.all(records.FixState)]
    latest = {state.name: each.stack(state.stack) for state, each in states}
    return {name: places.setting(stacks, stack) for name, stack in latest.items()}
