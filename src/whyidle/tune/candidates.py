"""What to try next: the fixes that the findings call for, and then a few that often help."""

from collections.abc import Iterator
from dataclasses import replace

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate, Job, one_of
from whyidle.model.report import Finding
from whyidle.model.terms import JobTerms
from whyidle.model.tuning import RISKS
from whyidle.tune import memory
from whyidle.tune.examination import Examination

# Compiling costs minutes where the others cost seconds.
SLOW_START_S = 120


def candidates(examined: Examination, terms: JobTerms, guesses: bool = True) -> list[Candidate]:
    """Return what to try, in the order of the findings. Without `guesses`, only what was seen."""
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
    )
    ranked = []
    for rank, finding in enumerate(findings):
        others = [each for fix in FIXES.values() for each in fix.for_finding(job, finding)]
        for each in (*_named(job, finding), *others):
            ranked.append((rank, replace(each, predicted=finding.predicted, rule=finding.rule)))
    for fix in FIXES.values():
        guess = settings.trainers[0] in fix.edits and fix.guess(job)
        if guess and (guesses or guess.source != "guess"):
            ranked.append((len(findings), guess))
    return [candidate for _, candidate in sorted(ranked, key=_priority)]


def _priority(ranked: tuple[int, Candidate]) -> tuple[bool, bool, int, bool]:
    rank, candidate = ranked
    is_guess = candidate.source == "guess"
    fixes = [FIXES[name] for name in candidate.changes[0].fixes if not is_guess]
    is_slow = any(each.start_s > SLOW_START_S for each in fixes)
    changes_learning = any(each.least_risk == RISKS[-1] for each in fixes)
    # Less accumulation is a larger batch that changes no learning, so it goes before any other.
    rank = -1 if "accumulation" in candidate.changes[0].fixes else rank
    return is_guess, is_slow, rank, changes_learning


def _named(job: Job, finding: Finding) -> Iterator[Candidate]:
    for name, value in (label.split("=") for label in finding.fixes):
        search = FIXES[name].search
        candidate = search(job, value, finding) if search else one_of(name, value)
        yield replace(candidate, source="finding")
