"""Which of the fixes that the findings call for may be tried in the user's real run."""

import math
from collections.abc import Iterator

from whyidle.fixes import FIXES
from whyidle.model.plan import Setup
from whyidle.model.recording import Recording
from whyidle.model.report import Finding, Report
from whyidle.model.tuning import Risk, within

MOST_WORKERS = 16
SPARE_CAPACITY = 1.25
READING_RULES = ("slow-input", "slow-storage")


def is_allowed(label: str, allowed: Risk) -> bool:
    name, _, value = label.partition("=")
    fix = FIXES[name]
    is_online = fix.online is True or value in (fix.online or ())
    return is_online and within(fix.least_risk, allowed)


def changes(findings: list[Finding], allowed: Risk) -> Iterator[tuple[Setup, Finding]]:
    for finding in findings:
        for label in finding.fixes:
            name, _, value = label.partition("=")
            if name != "workers" and is_allowed(label, allowed):
                yield Setup({name: value}), finding


def own_workers(recording: Recording) -> int:
    run = recording.processes[0].run
    return max((each.workers for each in run.loaders), default=0) if run else 0


def most_workers(report: Report, recording: Recording) -> int:
    """Reads that wait need no core each."""
    assert recording.job is not None
    run, finding = recording.processes[0].run, waiting_for_input(report)
    if not (finding and run and any(not each.streams for each in run.loaders)):
        return 0
    if finding.rule == "slow-storage" or float(finding.evidence.get("off_cpu_share") or 0) > 0.5:
        return MOST_WORKERS
    return min(math.floor(recording.job.usable_cores / len(recording.processes)), MOST_WORKERS)


def waiting_for_input(report: Report) -> Finding | None:
    return next((each for each in report.findings if each.rule in READING_RULES), None)


def workers_for(finding: Finding, workers: int) -> int:
    """Enough to build a batch in the time that the rest of a step takes."""
    share = min(finding.share or 0, 0.99)
    return math.ceil(SPARE_CAPACITY * (workers or share) / (1 - share))
