"""What to try next: the fixes that the findings call for, and then a few that often help."""

from collections.abc import Iterator
from dataclasses import replace

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate, Job, one_of
from whyidle.model.report import Finding, Report
from whyidle.tune.measurement import Measurement

# Compiling costs minutes where the others cost seconds.
SLOW_START_S = 120


def candidates(report: Report, plain: Measurement) -> Iterator[Candidate]:
    """Findings come ranked by their ceilings."""
    recording, settings = plain.recording, plain.run.settings
    assert recording.job is not None
    cores, timeline = (
        recording.job.usable_cores / len(recording.processes),
        recording.processes[0].timeline,
    )
    operators, rules = timeline.names if timeline else [], [each.rule for each in report.findings]
    job = Job(settings, plain.loader, plain.on_gpu, plain.step_s, cores, operators, rules)
    for finding in report.findings:
        others = [each for fix in FIXES.values() for each in fix.for_finding(job, finding)]
        offered = sorted([*others, *_named(job, finding)], key=lambda each: each.source == "guess")
        yield from (replace(each, predicted=finding.predicted) for each in offered)
    for fix in FIXES.values():
        if settings.trainers[0] in fix.edits and (guess := fix.guess(job)):
            yield guess


def _named(job: Job, finding: Finding) -> Iterator[Candidate]:
    named = [label.split("=") for label in finding.fixes]
    for name, value in sorted(named, key=lambda each: FIXES[each[0]].start_s > SLOW_START_S):
        search = FIXES[name].search
        candidate = search(job, value, finding) if search else one_of(name, value)
        yield replace(candidate, source="finding")
