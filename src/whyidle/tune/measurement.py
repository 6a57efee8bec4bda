"""What one run of a trial showed, worked out from its recording."""

from dataclasses import dataclass

import numpy as np

from whyidle.account.steps import FEWEST_RECOMPILES, per_step_ns, step_times
from whyidle.model.cause import Cause
from whyidle.model.columns import Floats
from whyidle.model.recording import Phase, Recording, Run
from whyidle.model.trial import TrainingLoader, TrialFacts
from whyidle.model.tuning import Unit

FEWEST_TIMED_STEPS = 2
# One full collection lands among one arm's timed steps and not among another's, run after run.
FEWEST_RECURRING_COLLECTIONS = 3


@dataclass
class Measurement:
    recording: Recording
    run: Run
    facts: TrialFacts
    losses: Floats  # One a step, warm-up included; empty if they could not be seen.
    work: dict[Unit, float]  # In the timed steps, over all ranks; absent if it was not counted.
    timed_s: float
    paused_share: float  # Of that, in evaluation and saves.
    one_off_s: float  # Start-up, and all else that a longer run would not repeat.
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
        return self.run.settings.device not in (None, "cpu")


def measure(recording: Recording) -> Measurement | None:
    """None if the run was too short to time."""
    runs = [process.run for process in recording.processes if process.run]
    finished = [(run, run.trial) for run in runs if run.trial]
    if not finished or recording.job is None:
        return None
    run, facts = max(finished, key=lambda each: len(each[0].steps))
    steps, first, times = run.steps, facts.warm_up_steps, step_times(run)
    timed = (np.arange(len(steps)) >= first) & (steps.phase != Phase.PARTIAL)
    # A job that ends by itself does not wait for its device, whose own clock then tells more.
    lengths_ns = max(steps.end_ns - steps.start_ns, times.total_ns, key=lambda ns: ns[timed].sum())
    compiling = timed & (times.hooked_ns[Cause.COMPILE] > 0)
    whole_ns, left_out_ns = int(lengths_ns[timed].sum()), 0
    if compiling.sum() < FEWEST_RECOMPILES:
        timed &= ~compiling
        left_out_ns += int(lengths_ns[compiling].sum())
    if timed.sum() < FEWEST_TIMED_STEPS:
        return None
    collecting_ns = per_step_ns(steps, run.spans.take(run.spans.cause == Cause.GC))[timed]
    if np.count_nonzero(collecting_ns) < FEWEST_RECURRING_COLLECTIONS:
        left_out_ns += int(collecting_ns.sum())

    # Batches that the workers built before the timed steps began are not those steps' work.
    batches = max(int(steps.backward_passes[timed].sum()), int(timed.sum()))
    earned = 1 - min(max(facts.drained_batches, 0) / batches, 0.5)
    timed_s = (whole_ns - left_out_ns) / earned / 1e9
    work: dict[Unit, float] = {"steps": float(timed.sum())}
    units: tuple[Unit, ...] = ("samples", "tokens")
    for unit in units:
        own = getattr(steps, unit)[timed]
        others = [getattr(each.steps, unit)[first:] for each in runs if each is not run]
        if (own > 0).mean() > 0.9:
            beside = sum(each[each > 0].mean() for each in others if (each > 0).any())
            work[unit] = float(own[own > 0].mean() + beside) * work["steps"]
    paused_ns = times.hooked_ns[Cause.EVALUATION] + times.hooked_ns[Cause.CHECKPOINT]
    warm_s = (int(steps.end_ns[first - 1]) - recording.job.started_ns) / 1e9
    checksums = [own.weights_checksum for each, own in finished if len(each.steps) == len(steps)]
    losses = [] if None in facts.losses[:-1] else list(filter(None, facts.losses))
    return Measurement(
        recording=recording,
        run=run,
        facts=facts,
        losses=np.array(losses, float),
        work=work,
        timed_s=timed_s,
        paused_share=min(int(paused_ns[timed].sum()) / 1e9 / timed_s, 0.99),
        one_off_s=warm_s + left_out_ns / 1e9 - first * timed_s / work["steps"],
        replicas_agree=len(set(checksums)) == 1 if len(checksums) > 1 and all(checksums) else None,
    )
