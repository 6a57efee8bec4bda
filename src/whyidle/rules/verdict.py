"""Puts the findings and the accounts together as a report."""

import shlex

import msgspec

from whyidle.account.machine import gpu_views
from whyidle.account.result import Account
from whyidle.model.cause import WORKING, Cause
from whyidle.model.recording import Recording
from whyidle.model.report import Report, Throughput
from whyidle.rules import unjudged
from whyidle.rules.devices import device_reports, host_report
from whyidle.rules.findings import Found, find
from whyidle.rules.rule import LEAST_SHARE, Scene
from whyidle.rules.sensor_notes import sensor_notes

# With more unexplained or less work than this, the lack of a finding is no sign of health.
MOST_UNEXPLAINED = 0.25
LEAST_WORKING = 0.55
MOST_WAITING = 0.2


def judge(recording: Recording, accounts: list[Account]) -> Report:
    notes = [*recording.notes, *(note for each in accounts for note in each.doubts + each.notes)]
    scene = Scene(recording, accounts, gpu_views(recording, accounts), notes)
    found = find(scene)
    notes += sensor_notes(scene)
    sampled = any(each.process.spied for each in accounts)
    judged = [each for each in accounts if each.ledger and not each.obstacle]
    if judged:
        several = len(recording.processes) > 1
        notes += [
            f"Rank {each.process.rank}: " * several + each.obstacle
            for each in accounts
            if each.obstacle
        ]
        if any(each.on_gpu and not each.profiled for each in judged) and found:
            notes.append("These are the host's times. The GPU may have worked through some of it.")
    if found:
        verdict, summary = found[0].rule.name, _summary(found[0])
    elif sampled or recording.machine:
        verdict, summary = "unknown", unjudged.summary(scene)
        notes += unjudged.heaviest_lines(scene)
    elif judged:
        verdict, summary = _without_findings(recording, judged)
    else:
        obstacles = [recording.obstacle, *(each.obstacle for each in accounts)]
        verdict, summary = "unknown", next(filter(None, obstacles), "Nothing was recorded.")
    return Report(
        verdict=verdict,
        summary=f"Sampled: {summary}" if sampled else summary,
        throughput=_throughput(accounts, recording.job is not None),
        devices=device_reports(scene),
        findings=[each.finding for each in found],
        would_not_help=_would_not_help(found) + _input_is_fine(judged),
        notes=list(dict.fromkeys(notes)),
        next=_next(recording, found, judged),
        exit_code=recording.job.exit_code if recording.job else None,
        host=host_report(scene),
        sampled=sampled,
    )


def _state(account: Account) -> str:
    assert account.ledger is not None
    busy, computing = account.ledger.share(*WORKING), account.ledger.share(Cause.COMPUTE)
    if not account.on_gpu:
        return f"Training runs on the CPU, which computes {computing:.0%} of the time"
    if busy > 0.8:
        return f"The GPU is busy {busy:.0%} of the time"
    return f"The GPU is idle {1 - busy:.0%} of the time"


def _summary(first: Found) -> str:
    account, share, headline = first.account, first.finding.share, first.rule.headline
    if account is None and first.rule.machine_headline:
        return f"{first.rule.machine_headline}."
    if account is None:
        return f"Time may be lost {headline}." if first.rule.check else f"{headline}."
    assert account.ledger is not None
    loses = f"time is lost {headline}"
    if share and not first.finding.estimated:
        loses = f"{share:.0%} of the time is spent {headline}"
    if account.doubts:
        return f"The trace cannot show how idle the GPU is, but {loses}."
    if not account.profiled:
        return f"{loses[0].upper()}{loses[1:]}."
    idle = 1 - account.ledger.share(*WORKING)
    if first.is_idleness and not first.finding.estimated and (share or 0) > idle / 2:
        if not account.on_gpu:
            return f"{_state(account)}; the rest is mostly {headline}."
        return f"The GPU is idle {idle:.0%} of the time, mostly {headline}."
    return f"{_state(account)}; {loses}."


def _without_findings(recording: Recording, judged: list[Account]) -> tuple[str, str]:
    def working(account: Account) -> float:
        return account.ledger.share(*WORKING) if account.ledger else 0

    worst = min(judged, key=working)
    assert worst.ledger is not None
    if not worst.profiled and worst.process.run and worst.process.run.settings.input_in_graph:
        return "unknown", (
            "No time is lost to saving, evaluation or logging. The input is inside the graph, so "
            "judging it and the rest takes a profiler window: about 30 steps, and no --light."
        )
    if not worst.profiled:
        return "unknown", (
            "No time is lost to input, saving, evaluation or logging. Judging the rest takes a "
            "profiler window, which needs about 30 steps and no --light."
        )
    if worst.doubts:
        return "unknown", "The trace does not show how idle the GPU really is. See the notes."
    if worst.ledger.share(Cause.UNEXPLAINED) > MOST_UNEXPLAINED:
        remedy = (
            "The profiled steps were unlike the others; run again on a quiet machine."
            if recording.job
            else "Profile again with host and GPU activity, or use whyidle run."
        )
        return "unknown", f"{_state(worst)}, and much of the rest is unexplained. {remedy}"
    waiting = max(each.ledger.share(Cause.COMMUNICATION) for each in judged if each.ledger)
    if waiting > MOST_WAITING:
        return (
            "unknown",
            f"Some ranks spend {waiting:.0%} of the time waiting for another. See the notes.",
        )
    if working(worst) < LEAST_WORKING:
        return "unknown", f"{_state(worst)}, and no one cause stands out. See the ledger."
    return "healthy", f"{_state(worst)}, and no fault was found."


def _would_not_help(found: list[Found]) -> list[str]:
    items = [item for each in found for item in each.would_not_help]
    account = found[0].account if found else None
    if account and account.ledger and account.on_gpu and account.profiled and not account.doubts:
        computing = account.ledger.share(Cause.COMPUTE)
        if computing < 0.4:
            items.append(f"mixed precision (the GPU computes {computing:.0%} of the time)")
    return items


def _input_is_fine(judged: list[Account]) -> list[str]:
    """A pipeline that cannot be watched is the first thing that people suspect."""
    hidden = [
        each for each in judged if each.process.run and each.process.run.settings.input_in_graph
    ]
    shares = [each.ledger.share(Cause.INPUT) for each in hidden if each.ledger and each.profiled]
    if not shares or max(shares) >= LEAST_SHARE:
        return []
    return [f"faster input (steps wait for it {max(shares):.0%} of the time)"]


def _next(recording: Recording, found: list[Found], judged: list[Account]) -> str | None:
    if recording.machine:
        return "whyidle attach PID for a running job, or whyidle run -- python train.py"
    if found and found[0].rule.comes_first and not found[0].account:
        return "whyidle check" if found[0].rule.name == "not-on-gpu" else None
    if recording.job and any(each.process.spied for each in judged):
        return f"whyidle run -- {shlex.join(recording.job.command)}"
    if recording.job and any(each.finding.fixes for each in found):
        return f"whyidle tune -- {shlex.join(recording.job.command)}"
    if found:
        return f"whyidle rules {found[0].rule.name}"
    if recording.job and judged and not any(each.profiled for each in judged):
        return f"whyidle run -- {shlex.join(recording.job.command)}"
    return None


def _throughput(accounts: list[Account], was_watched: bool) -> Throughput:
    """Ranks step together, and their samples add up."""
    ranks = list({each.process.rank: each.throughput for each in accounts}.values())
    if not ranks:
        return Throughput(steps=0 if was_watched else None)

    def total(rates: list[float | None]) -> float | None:
        return None if None in rates else sum(filter(None, rates))

    return msgspec.structs.replace(
        max(ranks, key=lambda each: (each.steps or 0, each.step_ms or 0)),
        samples_per_s=total([each.samples_per_s for each in ranks]),
        tokens_per_s=total([each.tokens_per_s for each in ranks]),
    )
