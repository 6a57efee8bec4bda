"""What to try next: the fixes that the findings call for, and then a few that often help."""

from collections.abc import Iterator
from dataclasses import replace

from whyidle.account.track import sum_by
from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate, Job, one_of
from whyidle.model.report import Finding
from whyidle.model.terms import JobTerms
from whyidle.readers.known_code import updates_weights
from whyidle.tune import memory
from whyidle.tune.examination import Examination

LEAST_SAVING = 0.03  # That a guess must promise.
DOUBTFUL = 0.15  # Of a finding's loss: what a fix is likely to save that the finding did not name.
UNMEASURED_SHARE = 0.2


def candidates(examined: Examination, terms: JobTerms, guesses: bool = True) -> list[Candidate]:
    """Return what to try. Without `guesses`, only what was seen."""
    recording, findings, settings = (
        examined.recording,
        examined.report.findings,
        examined.run.settings,
    )
    assert recording.job is not None
    timeline = recording.processes[0].timeline
    job = Job(
        settings,
        examined.diagnosis.loader,
        examined.on_gpu,
        examined.rhythm.step_s,
        examined.diagnosis.restart_share,
        recording.job.usable_cores / len(recording.processes),
        timeline.names if timeline else [],
        [each.rule for each in findings],
        terms,
        memory.most_batch_ratio(examined, examined.diagnosis),
        all(each.picture_pixels for each in examined.run.loaders),
        *_shares(examined),
    )
    found = []
    for finding in findings:
        others = [each for fix in FIXES.values() for each in fix.for_finding(job, finding)]
        saving = 1 - 1 / max(finding.predicted or [1.1])
        for each in (*_named(job, finding), *others):
            share = saving * (DOUBTFUL if each.source == "guess" else 1)
            found.append(
                replace(each, predicted=finding.predicted, rule=finding.rule, saving=share)
            )
    for fix in FIXES.values():
        guess = settings.trainers[0] in fix.edits and fix.guess(job)
        if guess and (guesses or guess.source != "guess"):
            found.append(guess)
    for each in found:
        own = FIXES[next(iter(each.changes[0].fixes))].saving(job)
        each.saving = each.saving if own is None else own
    return [each for each in found if each.source != "guess" or each.saving >= LEAST_SAVING]


def _shares(examined: Examination) -> tuple[float, float, float]:
    """Return the shares of a step in the optimizer, in convolutions, and in dispatch and Python."""
    report, stacks, samples = examined.report, examined.recording.stacks, examined.run.samples
    ledger, compute = report.devices[0].ledger if report.devices else None, report.compute
    if ledger is None or compute is None:
        return UNMEASURED_SHARE, 0, UNMEASURED_SHARE
    updating_ns = sum(
        weight
        for stack, weight in sum_by(samples.stack, samples.weight_ns).items()
        if stack >= 0 and updates_weights(stacks.leaf(stack))  # It may run the whole step.
    )
    passes_ms = compute.passes_ms or {}
    on_device = passes_ms.get("optimizer", 0) / ledger.span_ms * ("forward" in passes_ms)
    return (
        max(updating_ns / max(int(samples.weight_ns.sum()), 1), on_device),
        sum(each.ms for each in compute.operators if "conv" in each.name.lower()) / ledger.span_ms,
        sum(ledger.causes_ms.get(each, 0) for each in ("dispatch", "python")) / ledger.span_ms,
    )


def _named(job: Job, finding: Finding) -> Iterator[Candidate]:
    for name, value in (label.split("=") for label in finding.fixes):
        search = FIXES[name].search
        candidate = search(job, value, finding) if search else one_of(name, value)
        yield replace(candidate, source="finding")
