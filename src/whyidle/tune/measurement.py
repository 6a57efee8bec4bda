"""What one block of steps showed, over all ranks."""

import math
from dataclasses import dataclass

import numpy as np

from whyidle.account.steps import FEWEST_RECOMPILES
from whyidle.model.columns import Floats
from whyidle.model.trial import BatchRead, BlockResult, Checked, TrainingLoader
from whyidle.model.tuning import Unit
from whyidle.tune.work import Work

# One full collection lands among one arm's timed steps and not among another's, start after start.
FEWEST_RECURRING_COLLECTIONS = 3
# A queue that is full varies by one.
FEWEST_DRAINED_BATCHES = 2


@dataclass
class Measurement:
    result: BlockResult  # Of the slowest rank.
    work: Work  # In the timed steps.
    timed_s: float  # Without evaluation and saves, and with its share of an epoch's start.
    paused_s: float  # In those two.
    restart_share: float  # Of `timed_s`.
    one_off_s: float  # Start-up, and all else that a longer run would not repeat.
    start: int  # Counts the starts of the job.
    facts: Checked
    losses: Floats  # One a step that was checked; empty if they could not be seen.
    replicas_agree: bool | None

    def rate_per_s(self, unit: Unit) -> float | None:
        return self.work.in_unit(unit) / self.timed_s or None

    def per_step(self, unit: Unit) -> float | None:
        return self.work.in_unit(unit) / self.work.steps or None

    @property
    def step_s(self) -> float:
        return self.timed_s / self.work.steps

    @property
    def call_s(self) -> float:
        return self.timed_s / self.result.timed.calls

    @property
    def loader(self) -> TrainingLoader | None:
        return self.result.loader

    @property
    def epoch_steps(self) -> int | None:
        batches = self.loader and self.loader.epoch_batches
        return math.ceil(batches / self.result.batches_per_step) if batches else None

    @property
    def obstacles(self) -> dict[str, str]:
        return {fix.name: fix.describe(fix.name) for fix in self.result.fixes if fix.obstacle}


def measure(
    results: list[BlockResult], reads: list[BatchRead], wall_s: float, start: int
) -> Measurement:
    result = max(results, key=lambda each: each.took_ns)
    timed, loader = result.timed, result.loader
    paused_ns = timed.evaluation_ns + timed.checkpoint_ns
    left_out_ns = timed.compile_ns * (timed.compile_count < FEWEST_RECOMPILES)
    if not result.number and timed.gc_count < FEWEST_RECURRING_COLLECTIONS:
        left_out_ns += timed.gc_ns
    batches = timed.steps * result.batches_per_step
    restarts_ns = timed.restart_ns
    steady_ns = max(result.took_ns - paused_ns - left_out_ns - restarts_ns, result.took_ns / 100, 1)
    if result.drained_batches >= FEWEST_DRAINED_BATCHES:
        # Batches that the workers built before the timed steps began are not those steps' work.
        steady_ns /= 1 - min(result.drained_batches / batches, 0.8)
    restart_ns = 0.0
    if loader and loader.epoch_batches:
        beyond_a_batch_ns = result.restart_ns - (timed.input_ns - restarts_ns) / batches
        restart_ns = max(beyond_a_batch_ns, 0) * batches / loader.epoch_batches
    per_step = [
        sum(column) * all(column)
        for column in zip(*((r.samples, r.tokens, r.positions) for r in results), strict=True)
    ]
    facts = result.checked or Checked()
    if loader and loader.identity:
        wanted = (loader.identity.dataset, loader.examples)
        facts.reads = [read for read in reads if (read.dataset, read.examples) == wanted]
    checksums = [each.checked and each.checked.weights_checksum for each in results]
    losses = [] if None in facts.losses[:-1] else list(filter(None, facts.losses))
    return Measurement(
        result=result,
        work=Work(timed.steps, *(each * timed.steps for each in per_step)),
        timed_s=(steady_ns + restart_ns) / 1e9,
        paused_s=paused_ns / 1e9,
        restart_share=restart_ns / (steady_ns + restart_ns),
        one_off_s=wall_s - (paused_ns + steady_ns * result.whole.steps / timed.steps) / 1e9,
        start=start,
        facts=facts,
        losses=np.array(losses, float),
        replicas_agree=len(set(checksums)) == 1 if len(checksums) > 1 and all(checksums) else None,
    )
