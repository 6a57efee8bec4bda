"""Puts a search, finished or not, into words and into the report."""

import re

import msgspec
from msgspec.structs import replace

from whyidle.account.places import script_of
from whyidle.fixes.edits import edits_for
from whyidle.fixes.recipe import Recipe
from whyidle.model.plan import Setup
from whyidle.model.report import Finding, Report
from whyidle.model.secrets import command_line
from whyidle.model.terms import JobTerms
from whyidle.model.tuning import RISKS, Edit, Trial, Tuning
from whyidle.tune import budget
from whyidle.tune.examination import Baseline, Examination
from whyidle.tune.search import Search
from whyidle.tune.summary import recipe_notes, summary_of
from whyidle.tune.work import common_unit

UNREAD_FLAGS = "A flag given with --vary cannot be read back, so that it took effect is not shown."
UNCONFIRMED = "The best fixes were proven in a running job, and have not yet run from its start."
NO_LOSS = "The loss could not be seen, so learning was checked by the weights alone."


def winning_setup(search: Search) -> Setup:
    best = search.best()
    if best:
        return Recipe(best.setup, search.tally.runner.terms).applied()
    return Setup(flags=search.tally.examined[0].baseline.setup.flags)


def tuning_of(search: Search, protection: str, notes: list[str], is_final: bool) -> Tuning:
    runner, trials = search.tally.runner, search.tally.trials
    first, best = search.tally.examined[0], search.best()
    by_risk = {risk: search.best(risk) for risk in RISKS}
    edits, patch = edits_of(best, first, runner.terms) if best else ([], None)
    in_force = best.setup.labels if best else []
    untried = {
        each.name: each
        for each in (*search.unsettled.values(), *search.untried())
        if is_final and each.name not in in_force  # It may have been tried alone as well.
    }
    notes = [*first.report.notes, *notes]
    if untried:
        rhythm = search.tally.examined[-1].rhythm
        notes.append(budget.untried_note(runner, list(untried.values()), rhythm))
    notes += [UNCONFIRMED] * bool(best and best is not search.confirmed)
    notes += [UNREAD_FLAGS] * bool(search.policy.varied)
    notes += recipe_notes(trials, best.trial if best else None, runner.terms.length)
    notes += [NO_LOSS] * (not len(first.diagnosis.losses) and not first.run.settings.inference)
    notes += beaten_ceiling(first.report, best.trial) if best and best.trial else []
    is_exhausted = is_final and not untried
    summary = summary_of(trials, best.trial if best else None, is_exhausted)
    diagnosis = replace(first.report, summary=summary, notes=notes, next=None)
    rewrites, job = _uncured(search), first.recording.job
    was_varied = search.batch_curve or search.policy.varied or search.policy.only
    if job and is_exhausted and not (best or rewrites or was_varied):
        diagnosis.next = another_batch_size(job.command, first.report.throughput.batch_size)
    work = first.diagnosis.work
    return Tuning(
        **msgspec.structs.asdict(diagnosis),
        unit=best.entry.unit if best and best.entry else common_unit(work, work),
        trials=[replace(n, outcome="rejected") if n.learns_less else n for n in trials],
        best=best.trial if best else None,
        best_by_risk={risk: each.trial if each else None for risk, each in by_risk.items()},
        batch_curve=search.batch_curve,
        edits=edits,
        patch=patch,
        rewrites=rewrites,
        protection=protection,
        loss_curves=search.loss_curves,
        elapsed_s=round(runner.elapsed_s, 1),
        confirmed=best is not None and best is search.confirmed,
        untried=list(untried),
        run_length=runner.terms.length,
        starts=runner.starts,
        start_s=round(runner.start_s, 1),
    )


def another_batch_size(command: list[str], size: float | None) -> str:
    """Say how to try what no switch has reached, as in a job that forms its own batches."""
    flag = re.compile(rf"(?i)((?:batch[\w-]*|\bbs)[=\0]){size or 0:g}(?=\0|$)")
    varied, count = flag.subn(r"\1{batch}", "\0".join(command))
    if not size or count != 1:
        return (
            "try a setting of the job's own, such as its batch size: put {batch} for it in the "
            "command, and give whyidle tune --vary batch=A,B"
        )
    values = f"batch={size:g},{4 * size:g}"
    return command_line(["whyidle", "tune", "--vary", values, "--", *varied.split("\0")])


def edits_of(best: Baseline, first: Examination, terms: JobTerms) -> tuple[list[Edit], str | None]:
    """Return the edits that would make the winning fixes permanent, and their patch."""
    assert best.entry is not None
    flags = Setup(flags=best.setup.flags).labels
    changed = [each for each in flags if each not in first.baseline.setup.labels]
    lines = {name: best.entry.lines.get(name, []) for name in best.setup.fixes}
    script = script_of(first.recording.stacks, first.run.training_stacks)
    return edits_for(best.setup, changed, lines, first.run, script, terms)


def beaten_ceiling(report: Report, best: Trial) -> list[str]:
    """Return a note if the proven gain is above what the diagnosis gave as the most."""
    singly = [each.at_most or 0 for each in report.findings]
    most = (report.ceiling and report.ceiling.at_most) or max(singly, default=0)
    if not most or (best.speedup or 1) <= most:
        return []
    return [
        f"The measured {best.speedup:.2f}× is above the diagnosis's figure of {most:.2f}×, "
        "which covers only the losses that it found."
    ]


def _without_tried_advice(finding: Finding) -> Finding:
    """Drop the advice that is a fix: the first piece, and any later one that names a setting."""
    if not finding.fixes:
        return finding
    rest = [each for each in finding.advice[1:] if not each.startswith(("Try ", "Replay "))]
    return replace(finding, advice=[re.sub(r"^Or (.)", lambda n: n[1].upper(), n) for n in rest])


def _uncured(search: Search) -> list[Finding]:
    """Return the latest findings that have no fix, or whose fixes were tried in vain."""
    best = search.best()
    in_force = best.setup.labels if best else []
    examined = search.tally.examined
    before = [each for each in examined if set(each.baseline.setup.labels) <= set(in_force)]
    latest = max(before or examined[:1], key=lambda each: each.baseline.gain.speedup)
    lost = {
        fix.partition("=")[0]
        for trial in search.tally.trials
        for fix in trial.fixes
        if fix not in (*trial.against, *in_force) and trial.outcome != "faster"
    }
    return [
        _without_tried_advice(finding)
        for finding in latest.report.findings
        if {fix.partition("=")[0] for fix in finding.fixes} <= lost
        and (not finding.fixes or best is None or latest.baseline is best)
    ]
