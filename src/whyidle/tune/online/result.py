"""What `run --auto` changed, what that saved, and what is left to gain."""

import copy
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from whyidle.account.ceilings import speedup_without
from whyidle.model.plan import Setup
from whyidle.model.report import Finding, Report
from whyidle.model.terms import JobTerms
from whyidle.model.tuning import RISKS, AutoRun, Trial, within
from whyidle.tune.examination import Baseline, Examination
from whyidle.tune.online.job import CACHE
from whyidle.tune.pauses import Pauses, gain_with_pauses
from whyidle.tune.policy import Policy
from whyidle.tune.result import beaten_ceiling, edits_of
from whyidle.tune.search import Search

PROTECTION = "Trials were not sandboxed: this was the real run."
NOTHING_TO_TRY = "--auto changed nothing: no finding called for a fix that it may try."
TOO_SHORT = "--auto changed nothing: the job ended before it was diagnosed."
READING_RULES = ("slow-input", "slow-storage")
WITH_NUMERICS = Policy("numerics", is_real_run=True)


@dataclass
class AutoState:
    policy: Policy
    searches: list[Search] = field(default_factory=list)  # One for each pace that the job has had.
    is_searching: bool = True
    kept: Baseline | None = None
    has_filled_early: bool = False  # The cache, in the first diagnosis.
    saved_s: float = 0
    notes: list[str] = field(default_factory=list)


def _without_filling(first: Examination, kept: Baseline) -> Report:
    """Return the first diagnosis, less the time that its steps spent filling the cache."""
    while kept.parent and kept.parent.entry:
        kept = kept.parent
    report, rates, entry = first.report, first.report.throughput, kept.entry
    if kept.parent is not first.baseline or not (entry and rates.step_ms):
        return report
    plain_step_s = entry.plain_call_s * entry.step_s / entry.call_s
    ledgers = [each.ledger for each in report.devices if each.ledger]
    waits_ms = (each.causes_ms.get("input", 0) for each in ledgers)
    filling_ms = min([max(1e3 * (first.rhythm.step_s - plain_step_s), 0), *waits_ms])
    step_ms, devices = rates.step_ms - filling_ms, copy.deepcopy(report.devices)
    for ledger in (each.ledger for each in devices if each.ledger and filling_ms):
        ledger.span_ms -= filling_ms
        ledger.causes_ms["input"] -= filling_ms
    samples, tokens = (
        n and n * rates.step_ms / step_ms for n in (rates.samples_per_s, rates.tokens_per_s)
    )
    rates = replace(rates, step_ms=step_ms, samples_per_s=samples, tokens_per_s=tokens)
    filling_share = filling_ms / (step_ms + filling_ms)
    findings = [_resized(each, filling_share) for each in report.findings]
    return replace(report, throughput=rates, devices=devices, findings=findings)


def _resized(finding: Finding, filling_share: float) -> Finding:
    """Restate a finding's figures for a step without the share that filling the cache took."""
    own_share = filling_share * (CACHE in finding.fixes)

    def share(old: float) -> float:
        return max(old - own_share, 0) / (1 - filling_share)

    def gain(old: float) -> float:
        return round(speedup_without(share(1 - 1 / old)), 2)

    low, high = finding.predicted or (0, 0)
    return replace(
        finding,
        share=finding.share and round(share(finding.share), 4),
        at_most=finding.at_most and gain(finding.at_most),
        predicted=finding.predicted and (gain(low), gain(high)),
    )


def auto_run_of(state: AutoState, whole: Report, pauses: Pauses, elapsed_s: float) -> AutoRun:
    """Build the report. Where anything was kept, its diagnosis is that of the job before."""
    tally = state.searches[0].tally if state.searches else None
    trials, first = (tally.trials, tally.examined[0]) if tally and tally.examined else ([], None)
    kept, report, latest = state.kept, whole, whole
    if first and kept:
        before = _without_filling(first, kept) if state.has_filled_early else first.report
        steps = replace(before.throughput, steps=whole.throughput.steps)
        report = latest = replace(before, throughput=steps, exit_code=whole.exit_code)
    notes = [*dict.fromkeys([*report.notes, *whole.notes]), *state.notes]
    if not (trials or state.notes):
        notes.append(NOTHING_TO_TRY if first else TOO_SHORT)
    best, summary, next_step = kept.trial if kept else None, report.summary, report.next
    saved_s = round(max(state.saved_s, 0), 1) if any(n.proven_at_s for n in trials) else None
    if best and first:
        # Evaluation and saves gain nothing. They count as often as the whole run met them.
        gain = gain_with_pauses(kept, pauses, first.diagnosis)
        best.speedup, best.interval = round(gain.speedup, 3), gain.interval
        summary = (
            f"With {' '.join(best.fixes)} steps were {gain.speedup:.2f}× as fast "
            f"({gain.low:.2f} to {gain.high:.2f}), which saved about {_duration(saved_s or 0)}."
        )
        notes += beaten_ceiling(report, best)
        diagnoses = [each for search in state.searches for each in search.tally.examined]
        latest = next((each.report for each in diagnoses if each.baseline is kept), latest)
    elif gain_by_numerics(report, state.policy) and " -- " in (next_step or ""):
        next_step = f"whyidle run --auto --allow numerics -- {str(next_step).partition(' -- ')[2]}"
    in_force = kept.setup.fixes if kept else {}
    notes += _further(latest, state.policy, trials, "workers" in in_force, latest is whole)
    cured = READING_RULES if "workers" in in_force else ()
    edits, patch = edits_of(kept, first, JobTerms()) if kept and first else ([], None)
    return AutoRun(
        **asdict(replace(report, summary=summary, notes=notes, next=next_step)),
        unit=(best and best.unit) or "steps",
        trials=trials,
        best=best,
        best_by_risk={risk: best if best and within(best.risk, risk) else None for risk in RISKS},
        batch_curve=None,
        edits=edits,
        patch=patch,
        rewrites=[each for each in report.findings if not (each.fixes or each.rule in cured)],
        protection=PROTECTION,
        elapsed_s=round(elapsed_s, 1),
        starts=1,
        saved_s=saved_s,
    )


def _changes(finding: Finding) -> list[Setup]:
    return [Setup(dict([label.split("=")])) for label in finding.fixes]


def gain_by_numerics(report: Report, policy: Policy, is_whole_run: bool = True) -> str | None:
    """Say what the largest finding could gain, of those whose fixes need `--allow numerics`."""
    for finding in report.findings:
        changes = [*_changes(finding), *[Setup({"workers": ""})] * (finding.rule == "slow-storage")]
        barred = [
            each for each in changes if WITH_NUMERICS.allows(each) and not policy.allows(each)
        ]
        if barred:
            # The first steps have met no evaluation or save, and would overstate it.
            gain = f"about {finding.at_most:.1f}×" if finding.at_most and is_whole_run else "speed"
            return (
                f"--allow numerics may gain {gain}, with {barred[0].labels[0].rstrip('=')} for "
                f"{finding.rule}. Random draws or rounding may then differ from the plain run's."
            )
    return None


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _further(
    report: Report, policy: Policy, trials: list[Trial], has_workers: bool, is_whole_run: bool
) -> list[str]:
    notes = list(filter(None, [gain_by_numerics(report, policy, is_whole_run)]))
    workers_lost = not has_workers and any("workers" in n for each in trials for n in each.fixes)
    for finding in report.findings:
        is_for_tune = not all(map(WITH_NUMERICS.allows, _changes(finding)))
        if is_for_tune or (workers_lost and finding.fixes and finding.rule in READING_RULES):
            ceiling = f"about {finding.at_most:.1f}× " if finding.at_most and is_whole_run else ""
            notes.append(f"whyidle tune may gain {ceiling}more, for {finding.rule}.")
    return notes
