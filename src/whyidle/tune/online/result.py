"""What `run --auto` changed, what that saved, and what is left to gain."""

import itertools
import time

import msgspec

from whyidle.account.places import script_of
from whyidle.fixes.edits import edits_for
from whyidle.model.plan import Setup
from whyidle.model.report import Place, Report
from whyidle.model.tuning import RISKS, AutoRun, Edit, Trial, within
from whyidle.tune.online import choices
from whyidle.tune.online.search import OnlineSearch
from whyidle.tune.result import without_ceilings_below

PROTECTION = "None: this was the real run."
NOTHING_TO_TRY = "--auto changed nothing: no finding called for a fix that it may try."
TOO_SHORT = "--auto changed nothing: the job ended before it was diagnosed."


def kept_setup(search: OnlineSearch) -> Setup:
    entry = search.kept.entry
    loader = entry.latest.loader if entry and entry.latest else None
    return Setup(search.kept.setup.fixes, loader=loader.identity if loader else None)


def auto_run_of(search: OnlineSearch, whole: Report, lines: dict[str, list[Place]]) -> AutoRun:
    """Where anything was tried, the diagnosis is that of the job before it."""
    best, saved_s, patch = search.kept.trial, _saved_s(search), None
    edits: list[Edit] = []
    report = whole
    if search.first and search.trials:
        before, recording = search.first
        steps = msgspec.structs.replace(before.throughput, steps=whole.throughput.steps)
        report = msgspec.structs.replace(before, throughput=steps, exit_code=whole.exit_code)
        if best and (run := recording.processes[0].run):
            script = script_of(recording.stacks, run.training_stacks)
            edits, patch = edits_for(search.kept.setup, [], lines, run, script)
    notes = [*dict.fromkeys([*report.notes, *whole.notes]), *search.notes]
    if not (search.trials or search.notes):
        notes.append(NOTHING_TO_TRY if search.first else TOO_SHORT)
    kept = search.kept.setup.fixes
    summary, cured = report.summary, choices.READING_RULES if "workers" in kept else ()
    if best:
        _weigh_pauses(best, search)
        report = without_ceilings_below(report, best.speedup or 1)
        low, high = best.interval or (0, 0)
        summary = (
            f"With {' '.join(best.fixes)} steps were {best.speedup:.2f}× as fast "
            f"({low:.2f} to {high:.2f}), which saved about {_duration(saved_s or 0)}."
        )
    elif choices.gain_by_numerics(report, search.allowed) and " -- " in (report.next or ""):
        command = (report.next or "").partition(" -- ")[2]
        report.next = f"whyidle run --auto --allow numerics -- {command}"
    report = msgspec.structs.replace(
        report, summary=summary, notes=notes + _further(search, report)
    )
    return AutoRun(
        **msgspec.structs.asdict(report),
        unit="steps",
        trials=search.trials,
        best=best,
        best_by_risk={risk: best if best and within(best.risk, risk) else None for risk in RISKS},
        batch_curve=None,
        edits=edits,
        patch=patch,
        rewrites=[each for each in report.findings if not (each.fixes or each.rule in cured)],
        protection=PROTECTION,
        elapsed_s=round(time.monotonic() - search.started_s, 1),
        starts=1,
        saved_s=saved_s,
    )


def _weigh_pauses(best: Trial, search: OnlineSearch) -> None:
    """Evaluation and saves gain nothing. They count as often as the whole run met them."""
    progress = search.job.progress
    pause = progress.paused_s / progress.steps * (best.rate_per_s or 0)  # For each tuned step.
    best.speedup, low, high = (
        round((each + pause) / (1 + pause), 3)
        for each in (best.speedup or 1, *(best.interval or (1, 1)))
    )
    best.interval = low, high


def _saved_s(search: OnlineSearch) -> float | None:
    ends = [*search.periods, (search.job.progress.stepping_s, 1)]
    saved_s = sum((end[0] - at_s) * (gain - 1) for (at_s, gain), end in itertools.pairwise(ends))
    return round(max(saved_s, 0), 1) if any(each.proven_at_s for each in search.trials) else None


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _left_to_gain(search: OnlineSearch, report: Report) -> Report:
    """Return the diagnosis of the job with what was kept."""
    return search.latest if search.latest and search.kept.trial else report


def _further(search: OnlineSearch, report: Report) -> list[str]:
    report = _left_to_gain(search, report)
    notes = list(filter(None, [choices.gain_by_numerics(report, search.allowed)]))
    was_tried = any("workers" in fix for trial in search.trials for fix in trial.fixes)
    for finding in report.findings:
        is_for_tune = not all(choices.is_allowed(each, "numerics") for each in finding.fixes)
        lost = was_tried and finding.fixes and "workers" not in search.kept.setup.fixes
        if is_for_tune or (lost and finding.rule in choices.READING_RULES):
            ceiling = f"up to {finding.at_most:.1f}× " if finding.at_most else ""
            notes.append(f"whyidle tune may gain {ceiling}more, for {finding.rule}.")
    return notes
