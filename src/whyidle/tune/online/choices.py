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


def names_allowed(allowed: Risk) -> list[str]:
    return [name for name, fix in FIXES.items() if fix.online and within(fix.online, allowed)]


def is_allowed(label: str, allowed: Risk) -> bool:
    # Nothing would ever collect what was frozen in the middle of a run.
    return label.partition("=")[0] in names_allowed(allowed) and label != "gc=freeze"


def changes(findings: list[Finding], allowed: Risk) -> Iterator[tuple[Setup, Finding]]:
    for finding in findings:
        for label in finding.fixes:
            name, _, value = label.partition("=")
            if name != "workers" and is_allowed(label, allowed):
                yield Setup({name: value}), finding


def gain_by_numerics(report: Report, allowed: Risk) -> str | None:
    """Say what the largest finding could gain, of those whose fixes need `--allow numerics`."""
    for finding in report.findings:
        labels = [*finding.fixes, *["workers"] * (finding.rule == "slow-storage")]
        barred = [n for n in labels if is_allowed(n, "numerics") and not is_allowed(n, allowed)]
        if barred:
            gain = f"up to {finding.at_most:.1f}×" if finding.at_most else "speed"
            return (
                f"--allow numerics may gain {gain}, with {barred[0]} for {finding.rule}. "
                "Random draws or rounding may then differ from the plain run's."
            )
    return None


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
