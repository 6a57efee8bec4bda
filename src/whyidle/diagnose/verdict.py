"""Puts the findings and the accounts together as a report."""

from whyidle.account.result import Account
from whyidle.diagnose import ranks
from whyidle.diagnose.ceiling import ceiling_of
from whyidle.diagnose.examine import Examined, examine
from whyidle.diagnose.findings import Found, find
from whyidle.diagnose.next_step import next_step
from whyidle.model.cause import WORKING, Cause
from whyidle.model.recording import Job, Recording
from whyidle.model.report import PhaseReport, Report
from whyidle.rules.common.rule import LEAST_SHARE, Peer

# With more unexplained or less work than this, the lack of a finding is no sign of health.
MOST_UNEXPLAINED = 0.25
LEAST_WORKING = 0.55
MOST_WAITING = 0.2
MOST_OTHER_WORK = 0.1
STEPS_FOR_A_PROFILE = 60
MOSTLY = 0.6  # An estimate above this is surely over half.


def diagnose(recording: Recording) -> Report:
    return conclude([examine(recording)])


def conclude(parts: list[Examined]) -> Report:
    """The parts are one job's files: its ranks' traces, or its machines' recordings."""
    first, accounts = parts[0], [each for part in parts for each in part.accounts]
    notes = [note for part in parts for note in part.notes]
    group = ranks.group_of([each for part in parts for each in part.peers], notes)
    found, peers = find(parts, group), group.peers
    judged, sampled = [each.account for each in peers], any(each.is_sampled for each in accounts)
    if judged:
        notes += ranks.notes_on(accounts)
        if any(each.on_gpu and not each.profiled for each in judged) and found:
            notes.append("These are the CPU's times. The GPU may have been working for some of it.")
    if found:
        verdict, summary = found[0].rule.name, _summary(found[0])
    elif first.unjudged:
        verdict, summary = "unknown", first.unjudged[0]
        notes += first.unjudged[1]
    elif judged:
        verdict, summary = _without_findings(first.job, peers)
    else:
        obstacles = [*(part.obstacle for part in parts), *(each.obstacle for each in accounts)]
        verdict, summary = "unknown", next(filter(None, obstacles), "Nothing was recorded.")
    devices = [each for part in parts for each in part.devices]
    ranks.split_collectives(devices, group)
    # The summary, the bars and the timeline are all of this one.
    shown = min(
        peers,
        key=lambda each: (each.account is not (found and found[0].account), _working(each.account)),
        default=None,
    )
    places = [(each.rank, each.id) for each in devices]
    if shown and summary.startswith("The GPU ") and len({each.process.rank for each in judged}) > 1:
        summary = f"Rank {shown.account.process.rank}'s {summary.removeprefix('The ')}"
    codes = [part.job.exit_code for part in parts if part.job]
    throughput = ranks.throughput(accounts, first.job is not None)
    phases = [_phase(change, each, first) for change, each in first.phases]
    if phases:
        throughput.steps = sum(each.steps or 0 for each in phases)
        throughput.startup_s = first.phases[0][1].accounts[0].throughput.startup_s
    elif throughput.steps:
        rates = throughput.step_ms, throughput.samples_per_s
        phases = [PhaseReport(throughput.steps, *rates, verdict, None, throughput.batch_size)]
    if found and found[0].rule.name == "hang":  # How its steps went before is beside the point.
        found = found[:1]
    return Report(
        verdict=verdict,
        summary=f"Sampled: {summary}" if sampled else summary,
        throughput=throughput,
        devices=devices,
        findings=[each.finding for each in found],
        would_not_help=_would_not_help(found) + _input_is_fine(peers),
        notes=ranks.distinct(notes, len({each.process.rank for each in accounts})),
        next=next_step(first, found, judged, verdict),
        exit_code=max(codes, key=bool, default=None),
        host=first.host,
        sampled=sampled,
        environment=first.environment,
        ceiling=None if verdict == "hang" else ceiling_of(found, peers),
        what_if=None if verdict == "hang" else ranks.what_if(group),
        shown_device=places.index((shown.account.process.rank, shown.account.device))
        if shown
        else None,
        compute=shown.compute if shown else None,
        phases=phases,
        startup=first.startup,
    )


def _phase(change: str | None, examined: Examined, reported: Examined) -> PhaseReport:
    report = conclude([examined])
    rates, is_reported = report.throughput, examined.peers is reported.peers
    figures = rates.steps, rates.step_ms, rates.samples_per_s
    return PhaseReport(
        *figures, report.verdict, change, rates.batch_size, is_reported, report.findings
    )


def _percent(share: float) -> str:
    """A GPU that runs kernels is never wholly idle."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _is_busy_with_other_work(account: Account) -> bool:
    """The driver counts no copy as busy, and does count an evaluation's kernels."""
    assert account.ledger is not None
    other = account.ledger.share(Cause.COPY, Cause.EVALUATION, Cause.ROLLOUT)
    return account.on_gpu and other >= MOST_OTHER_WORK


def _state(account: Account) -> str:
    assert account.ledger is not None
    busy, computing = account.ledger.share(*WORKING), account.ledger.share(Cause.COMPUTE)
    if not account.on_gpu:
        if account.throughput.step in ("call", "token"):
            return f"The model runs on the CPU, which computes {_percent(computing)} of the time"
        return f"Training runs on the CPU, which computes {_percent(computing)} of the time"
    if _is_busy_with_other_work(account):
        return f"The GPU computes for training {computing:.0%} of the time"
    if busy > 0.8:
        return f"The GPU is busy {busy:.0%} of the time"
    return f"The GPU is idle {_percent(1 - busy)} of the time"


def _summary(first: Found) -> str:
    account, share, headline = first.account, first.finding.share, first.rule.headline
    if first.summary:
        return f"{first.summary}."
    if account is None:
        return f"Time may be lost {headline}." if first.rule.check else f"{headline}."
    assert account.ledger is not None
    loses = f"{'most of the ' * ((share or 0) > MOSTLY)}time is lost {headline}"
    if share and not first.finding.estimated:
        loses = f"{share:.0%} of the time is spent {headline}"
    if share and first.rule.name == "straggler":
        late = first.finding.evidence["late_rank"]
        whom = "whichever is late" if late is None else f"rank {late}"
        return f"The ranks spend {share:.0%} of the time waiting for {whom}."
    if account.profile.doubts:
        return f"The trace cannot show how idle the GPU is, but {loses}."
    if not account.profiled:
        return f"{loses[0].upper()}{loses[1:]}."
    idle = 1 - account.ledger.share(*WORKING)
    if first.is_idleness and not first.finding.estimated and (share or 0) > idle / 2:
        if not account.on_gpu or _is_busy_with_other_work(account):
            return f"{_state(account)}; the rest is mostly {headline}."
        return f"The GPU is idle {_percent(idle)} of the time, mostly {headline}."
    return f"{_state(account)}; {loses}."


def _working(account: Account) -> float:
    return account.share(*WORKING)


def _without_findings(job: Job | None, peers: list[Peer]) -> tuple[str, str]:
    judged = [each.account for each in peers]
    worst = min(judged, key=_working)
    assert worst.ledger is not None
    if not worst.profiled and any(each.input_in_graph for each in peers):
        return "unknown", (
            "No time is lost to saving, evaluation or logging. The input is inside the graph, so "
            "judging it and the rest takes the profiler: about 30 steps, and no --light."
        )
    if not worst.profiled:
        return "unknown", (
            "No time is lost to input, saving, evaluation or logging. Judging the rest takes a "
            + (
                "profile, which needs about 30 steps and no --light."
                if (worst.throughput.steps or 0) < STEPS_FOR_A_PROFILE
                else "profile, and this run has none: see the notes, and leave out --light."
            )
        )
    if worst.profile.doubts:
        return "unknown", "The trace does not show how idle the GPU really is. See the notes."
    if worst.ledger.share(Cause.UNEXPLAINED) > MOST_UNEXPLAINED:
        remedy = (
            "The profiled steps were unlike the others; run again on a quiet machine."
            if job
            else "Profile again with host and GPU activity, or use whyidle run."
        )
        return "unknown", f"{_state(worst)}, and much of the rest is unexplained. {remedy}"
    waiting = max(each.ledger.share(Cause.COMMUNICATION) for each in judged if each.ledger)
    if waiting > MOST_WAITING:
        return (
            "unknown",
            f"Some ranks spend {waiting:.0%} of the time in collectives, for no one cause.",
        )
    copying = max(each.share(Cause.COPY) for each in peers)
    if copying > MOST_WAITING:
        return (
            "unknown",
            f"The GPU spends {copying:.0%} of the time on copies that overlap no computing.",
        )
    if _working(worst) < LEAST_WORKING:
        return "unknown", f"{_state(worst)}, and no one cause stands out."
    return "healthy", f"{_state(worst)}, and no fault was found."


def _would_not_help(found: list[Found]) -> list[str]:
    items = [item for each in found for item in each.would_not_help]
    account = found[0].account if found else None
    if (
        account
        and account.ledger
        and account.on_gpu
        and account.profiled
        and not account.profile.doubts
    ):
        computing = account.ledger.share(Cause.COMPUTE)
        if computing < 0.4:
            items.append(f"mixed precision (the GPU computes {_percent(computing)} of the time)")
    return items


def _input_is_fine(peers: list[Peer]) -> list[str]:
    """A pipeline that cannot be watched is the first thing that people suspect."""
    shares = [
        each.share(Cause.INPUT) for each in peers if each.input_in_graph and each.account.profiled
    ]
    if not shares or max(shares) >= LEAST_SHARE:
        return []
    return [f"faster input (steps wait for it {max(shares):.0%} of the time)"]
