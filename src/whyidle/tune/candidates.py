"""What to try next: the fixes that the findings call for, and then a few that often help."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from whyidle.model.report import Finding, Report
from whyidle.model.setup import Setup
from whyidle.tune.measurement import Measurement

MOST_PREFETCH = 8
GROUP_SIZES = range(2, 129)
USUAL_GROUP = 32
LONGEST_GROUPED_STEP_S = 0.02


@dataclass
class Candidate:
    """Alternatives for one purpose. With `doubles`, the first is doubled for as long as it pays."""

    changes: list[Setup]
    source: Literal["finding", "guess", "user"]
    doubles: str | None = None
    predicted: tuple[float, float] | None = None
    # Added to the best of them, if that falls short of the prediction.
    partner: Setup | None = None

    @property
    def name(self) -> str:
        return self.doubles or " ".join(self.changes[0].labels)


def _of(label: str, source: Literal["finding", "guess"]) -> Candidate:
    name, _, value = label.partition("=")
    return Candidate([Setup({name: value})], source)


def candidates(report: Report, plain: Measurement) -> Iterator[Candidate]:
    """Findings come ranked by their ceilings."""
    for finding in report.findings:
        for candidate in _for_finding(finding, plain):
            candidate.predicted = finding.predicted
            yield candidate
    if plain.run.settings.keras or plain.run.settings.graph_runtime:
        yield from _graph_guesses(plain)
        return
    loader, threads = plain.loader, plain.run.settings.threads or 1
    if threads > 1 and (plain.on_gpu or (loader and loader.workers) or report.findings):
        yield _of(f"threads={_spare_threads(plain) if loader and loader.workers else 1}", "guess")
    yield _of("fused_optimizer=true", "guess")
    timeline = plain.recording.processes[0].timeline
    if plain.on_gpu and timeline and "aten::convolution" in timeline.names:
        both = [Setup({"cudnn_benchmark": value}) for value in ("true", "false")]
        yield Candidate(both, "guess")
    if not any(finding.rule == "per-sample-loop" for finding in report.findings):
        yield from _larger_batches(plain, "guess")
    if plain.on_gpu:
        yield _of("compile=true", "guess")


def _graph_guesses(plain: Measurement) -> Iterator[Candidate]:
    settings = plain.run.settings
    if settings.can_group_steps and plain.step_s < LONGEST_GROUPED_STEP_S:
        yield _grouping(plain, "guess")
    yield from _larger_batches(plain, "guess")
    if settings.can_group_steps and not settings.jit_compile:
        yield _of("jit_compile=true", "guess")
    if settings.keras and plain.on_gpu:
        yield Candidate([Setup({"mixed_precision": each}) for each in ("bf16", "fp16")], "guess")


def _grouping(plain: Measurement, source: Literal["finding", "guess"]) -> Candidate:
    """Keras runs past the end of a fixed epoch that the group does not divide."""
    epoch = (plain.loader and plain.loader.fixed_epoch_batches) or 0
    dividing = [size for size in GROUP_SIZES if epoch % size == 0]
    size = min(dividing or [USUAL_GROUP], key=lambda size: abs(size - USUAL_GROUP))
    return _of(f"steps_per_execution={size}", source)


def _for_finding(finding: Finding, plain: Measurement) -> Iterator[Candidate]:
    loader = plain.loader
    if finding.rule == "launch-bound":
        yield from _larger_batches(plain, "finding")
    # Compiling costs minutes where the others cost seconds.
    for label in sorted(finding.fixes, key=lambda label: "compile=" in label):
        candidate = _of(label, "finding")
        if label.startswith("steps_per_execution="):
            candidate = _grouping(plain, "finding")
        elif label.startswith("workers=") and finding.rule == "slow-input":
            candidate.doubles = "workers"
            if not plain.on_gpu and (plain.run.settings.threads or 1) > 1:
                candidate.partner = Setup({"threads": "1"})  # The workers need cores too.
        elif label.startswith("threads=") and label != "threads=1":
            candidate.changes.append(Setup({"threads": "1"}))  # Small operators share out badly.
        elif label == "compile=true" and plain.on_gpu:
            candidate.changes.append(Setup({"compile": "cuda-graphs"}))
        yield candidate
    if loader is None or loader.identity is None:
        return
    if finding.rule == "slow-storage":
        # Reads that wait can overlap, however few the cores.
        yield Candidate([Setup({"workers": str(max(4, 2 * loader.workers))})], "finding", "workers")
    if finding.rule in ("slow-input", "slow-storage", "worker-restart") and loader.workers:
        yield _of(f"prefetch={MOST_PREFETCH}", "guess")
        if not finding.fixes:
            # Reads that wait can overlap, however few the cores.
            if float(finding.evidence.get("off_cpu_share") or 0) > 0.5:
                yield Candidate([Setup({"workers": str(2 * loader.workers)})], "guess", "workers")
            yield _of("workers=0", "guess")
    elif finding.rule == "slow-input":
        # Workers that lose alone may win if they outlast short epochs, or get cores of their own.
        for label in finding.fixes:
            together = _of(label, "finding").changes[0].plus(Setup({"persistent_workers": "true"}))
            if (plain.run.settings.threads or 1) > 1:
                yield Candidate([together.plus(Setup({"threads": "1"}))], "guess")
            yield Candidate([together], "guess")


def _larger_batches(plain: Measurement, source: Literal["finding", "guess"]) -> Iterator[Candidate]:
    if plain.loader and plain.loader.batch_size:
        doubled = Setup({"batch_size": str(2 * plain.loader.batch_size)})
        yield Candidate([doubled], source, "batch_size")


def _spare_threads(plain: Measurement) -> int:
    assert plain.recording.job is not None and plain.loader is not None
    cores = plain.recording.job.usable_cores / len(plain.recording.processes)
    spare = math.floor(cores) - plain.loader.workers
    return max(min(spare, (plain.run.settings.threads or 1) // 2), 1)
