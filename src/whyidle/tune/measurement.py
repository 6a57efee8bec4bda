"""What one run of a trial showed, read from its journals."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from whyidle.account.steps import FEWEST_RECOMPILES, per_step_ns
from whyidle.model.cause import Cause
from whyidle.model.columns import Floats
from whyidle.model.plan import LoaderIdentity
from whyidle.model.recording import Phase, Recording, Run
from whyidle.model.report import Place
from whyidle.model.stacks import Stacks
from whyidle.model.tuning import Unit
from whyidle.readers.journal import Journal
from whyidle.rules import places

FEWEST_TIMED_STEPS = 2
# One full collection lands inside one arm's stretch and outside another's, run after run.
FEWEST_RECURRING_COLLECTIONS = 3


class TrainingLoader(msgspec.Struct):
    """A DataLoader, or what Keras was given to fit."""

    workers: int
    streams: bool
    batch_size: int | None
    examples: int | None
    identity: LoaderIdentity | None = None
    persistent: bool = False
    epoch_batches: int | None = None
    fixed_epoch_batches: int | None = None  # Keras's steps_per_epoch.


class Read(msgspec.Struct):
    """One batch, as the process that built it saw it."""

    dataset: str
    examples: int | None
    worker: int | None
    pid: int
    asked_for_id: bool
    shares_file: bool
    samples: list[tuple[int, int]] | None = None  # Keys and checksums of a few.
    seed: int | None = None  # If it drew from a global random generator.
    own_generator: int | None = None  # The state of the dataset's own, if it drew from that.


class _Facts(msgspec.Struct):
    warm_up_steps: int
    peak_bytes: int
    loader: TrainingLoader | None
    batches: list[int]
    losses: list[str | None]
    drained_batches: int = 0
    device_ns: int | None = None
    dataset_changes: bool = False
    draws: bool = False  # Whether a graph's input takes random numbers.
    weights_moved: bool | None = None
    weights_checksum: int | None = None


@dataclass
class Measurement:
    recording: Recording
    run: Run
    facts: _Facts
    reads: list[Read]
    losses: Floats  # One a step, warm-up included; empty if they could not be seen.
    obstacles: dict[str, str]  # By fix: why it had no effect.
    fix_places: dict[str, list[Place]]
    work: dict[Unit, float]  # In the timed stretch, over all ranks; absent if it was not counted.
    timed_s: float
    paused_share: float  # Of that, in evaluation and saves.
    one_off_s: float  # Start-up, and all else that a longer run would not repeat.
    ended_itself: bool
    replicas_agree: bool | None = None  # Unknown unless several ranks ended at the same step.

    def rate_per_s(self, unit: Unit) -> float | None:
        return self.work[unit] / self.timed_s if unit in self.work else None

    def per_step(self, unit: Unit) -> float | None:
        return self.work[unit] / self.work["steps"] if unit in self.work else None

    @property
    def step_s(self) -> float:
        return self.timed_s / self.work["steps"]

    @property
    def loader(self) -> TrainingLoader | None:
        return self.facts.loader

    @property
    def on_gpu(self) -> bool:
        return self.facts.device_ns is not None


def measure(folder: Path, recording: Recording) -> Measurement | None:
    """None if the run was too short to time."""
    stacks = Stacks()
    journals = [Journal(path, stacks) for path in sorted(folder.glob("*.jsonl"))]
    runs = [process.run for process in recording.processes if process.run]
    ends_ns = {int(run.steps.end_ns[-1]): run for run in runs}
    finished = [
        each
        for each in journals
        if each.records["trial"] and each.records["step"][-1][1] in ends_ns
    ]
    if not finished or recording.job is None:
        return None
    lead = max(finished, key=lambda each: len(each.records["step"]))
    run, facts = ends_ns[lead.records["step"][-1][1]], _facts(lead)
    steps, first = run.steps, facts.warm_up_steps
    lengths_ns = steps.end_ns - steps.start_ns
    timed = (np.arange(len(steps)) >= first) & (steps.phase != Phase.PARTIAL)
    stretch_ns = max(int(lengths_ns[timed].sum()), facts.device_ns or 0)

    compiling = timed & (per_step_ns(steps, run.spans.take(run.spans.cause == Cause.COMPILE)) > 0)
    left_out_ns = 0
    if compiling.sum() < FEWEST_RECOMPILES:
        timed &= ~compiling
        left_out_ns += int(lengths_ns[compiling].sum())
    if timed.sum() < FEWEST_TIMED_STEPS:
        return None
    collecting_ns = per_step_ns(steps, run.spans.take(run.spans.cause == Cause.GC))[timed]
    if np.count_nonzero(collecting_ns) < FEWEST_RECURRING_COLLECTIONS:
        left_out_ns += int(collecting_ns.sum())

    # Batches that the workers built before the stretch began are not its work.
    batches = max(int(steps.backward_passes[timed].sum()), int(timed.sum()))
    earned = 1 - min(max(facts.drained_batches, 0) / batches, 0.5)
    timed_s = (stretch_ns - left_out_ns) / earned / 1e9
    work: dict[Unit, float] = {"steps": float(timed.sum())}
    units: tuple[Unit, ...] = ("samples", "tokens")
    for unit in units:
        own = getattr(steps, unit)[timed]
        others = [getattr(each.steps, unit)[first:] for each in runs if each is not run]
        if (own > 0).mean() > 0.9:
            beside = sum(each[each > 0].mean() for each in others if (each > 0).any())
            work[unit] = float(own[own > 0].mean() + beside) * work["steps"]
    pauses = run.spans.take(np.isin(run.spans.cause, (Cause.EVALUATION, Cause.CHECKPOINT)))
    warm_s = (int(steps.end_ns[first - 1]) - recording.job.started_ns) / 1e9
    fixes = {name: (obstacle, stack) for name, _, obstacle, stack in lead.records["fix"]}
    peers = [each for each in finished if len(each.records["step"]) == len(lead.records["step"])]
    checksums = [_facts(each).weights_checksum for each in peers]
    return Measurement(
        recording=recording,
        run=run,
        facts=facts,
        reads=_training_reads(journals, facts.loader),
        losses=np.array(
            [] if None in facts.losses[:-1] else list(filter(None, facts.losses)), float
        ),
        obstacles={name: obstacle for name, (obstacle, _) in fixes.items() if obstacle},
        fix_places={n: places.setting(stacks, lead.stack(s)) for n, (_, s) in fixes.items()},
        work=work,
        timed_s=timed_s,
        paused_share=min(int(per_step_ns(steps, pauses)[timed].sum()) / 1e9 / timed_s, 0.99),
        one_off_s=warm_s + left_out_ns / 1e9 - first * timed_s / work["steps"],
        ended_itself=not lead.records["stopped"],
        replicas_agree=len(set(checksums)) == 1 if len(checksums) > 1 and all(checksums) else None,
    )


def _facts(lead: Journal) -> _Facts:
    return msgspec.convert(lead.records["trial"][-1][0], _Facts)


def _training_reads(journals: list[Journal], loader: TrainingLoader | None) -> list[Read]:
    if loader is None or loader.identity is None:
        return []
    reads = [msgspec.convert(f, Read) for each in journals for (f,) in each.records["read"]]
    wanted = (loader.identity.dataset, loader.examples)
    return [read for read in reads if (read.dataset, read.examples) == wanted]
