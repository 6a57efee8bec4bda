"""Judges one recording by itself. What that leaves is small, however large the recording was."""

import itertools
from dataclasses import dataclass, field, replace

from whyidle.account import accounts_of
from whyidle.account.ceilings import LARGEST_SHARE, Ceilings, speedup_without
from whyidle.account.machine import gpu_views
from whyidle.account.phases import phases_of
from whyidle.account.result import Account
from whyidle.account.startup import startup_of
from whyidle.account.what_if import what_if
from whyidle.diagnose import unjudged
from whyidle.diagnose.computing import compute_of
from whyidle.diagnose.devices import device_reports, environment, host_report
from whyidle.diagnose.sensor_notes import sensor_notes
from whyidle.model.cause import WORKING, Cause
from whyidle.model.recording import Job, Recording
from whyidle.model.report import DeviceReport, HostReport, Startup
from whyidle.rules import RULES
from whyidle.rules.common.rule import Claim, DeviceContext, Headroom, MachineContext, Peer, Rule

OVERHEAD = {Cause.DISPATCH, Cause.QUEUED, Cause.PYTHON, Cause.SYNC}
# A fix seldom removes all of its cause. The low end of a prediction is for this much of it.
PARTLY = 0.5
PROFILED_WEIGHT = 3  # Far more can be said of a phase that had a profiler window.
LEAST_REPLAYED_GAIN = 1.03


@dataclass
class Examined:
    accounts: list[Account]
    job: Job | None
    obstacle: str | None
    is_text: bool
    notes: list[str]
    peers: list[Peer] = field(default_factory=list)  # The accounts that could be judged.
    # Each with its rule's name; a claim about the machine has no peer.
    claims: list[tuple[str, Peer | None, Claim]] = field(default_factory=list)
    devices: list[DeviceReport] = field(default_factory=list)
    host: HostReport | None = None
    environment: dict[str, str] = field(default_factory=dict)
    # For sensors or stack samples that support no finding: a summary, and notes.
    unjudged: tuple[str, list[str]] | None = None
    phases: "list[tuple[str | None, Examined]]" = field(default_factory=list)  # With what began it.
    startup: Startup | None = None

    def drop_events(self) -> None:
        lighter = {each: each.without_events() for each in self.accounts}
        self.accounts = list(lighter.values())
        for peer in self.peers:
            peer.account = lighter[peer.account]


def examine(recording: Recording) -> Examined:
    """Judge each phase, and return the longest, which lists them all."""
    parts = phases_of(recording)
    phases = [(each.change, _examine_phase(each.recording)) for each in parts]
    weights = [
        part.took_ns * (PROFILED_WEIGHT if any(each.profiled for each in own.accounts) else 1)
        for part, (_, own) in zip(parts, phases, strict=True)
    ]
    longest = phases[weights.index(max(weights))][1]
    first, job = parts[0].recording.processes, recording.job
    run = first[0].run if first else None
    startup = startup_of(run, recording.stacks, job.started_ns) if run and job else None
    return replace(longest, phases=phases if len(phases) > 1 else [], startup=startup)


def _examine_phase(recording: Recording) -> Examined:
    accounts = accounts_of(recording)
    notes = [
        *recording.notes,
        *(note for each in accounts for note in each.profile.doubts + each.notes),
    ]
    context = MachineContext(recording, accounts, gpu_views(recording, accounts), notes)
    result = Examined(
        accounts, recording.job, recording.obstacle, recording.machine is not None, notes
    )
    for account in accounts:
        if account.ledger is not None and not account.obstacle:
            busy = next(
                (each.utilization for each in context.views if account in each.accounts), None
            )
            peer, claims = _check(DeviceContext(recording, account, {}, notes, busy))
            result.peers.append(peer)
            result.claims += [(rule.name, peer, claim) for rule, claim in claims]
    claimed = {name for name, _, _ in result.claims}
    for rule in RULES:
        if (
            rule.name not in claimed
            and rule.check_machine
            and (claim := rule.check_machine(context))
        ):
            result.claims.append((rule.name, None, claim))
    notes += sensor_notes(context)
    result.devices, result.host = device_reports(context), host_report(context)
    result.environment = environment(context)
    if result.is_text or any(each.process.attached for each in accounts):
        result.unjudged = unjudged.summary(context), unjudged.heaviest_lines(context)
    return result


def _check(context: DeviceContext) -> tuple[Peer, list[tuple[Rule, Claim]]]:
    account, ledger = context.account, context.account.ledger
    assert ledger is not None
    # Sampled host time beyond the driver's idle share was hidden behind a busy GPU.
    most = 1 - (context.utilization or 0) if account.is_sampled else 1
    context.left = {cause: min(ledger.share(cause), most) for cause in ledger.causes_ns}
    ceilings, claims = Ceilings(account), []
    taken: dict[Cause, float] = {}
    for rule in RULES:
        if not (rule.check and (claim := rule.check(context))):
            continue
        if claim.takes and claim.estimate is None:
            claim.gain = _gains(claim, ceilings)
            if claim.curable_share:
                share = max(claim.curable_share, sum(claim.takes.values()))
                claim.gain = speedup_without(PARTLY * share), speedup_without(share)
            if rule.needs_replay and claim.gain[1] < LEAST_REPLAYED_GAIN:
                continue
            if account.process.run and Cause.PYTHON in claim.takes and round(claim.gain[1], 2) <= 1:
                claim.gain = None  # The window missed these stalls, so their share sizes them.
        claims.append((rule, claim))
        context.blamed.update((n.file, n.line) for n in claim.where if n.role == "time")
        for cause, share in claim.takes.items():
            taken[cause] = taken.get(cause, 0) + share
            context.left[cause] = max(context.share(cause) - share, 0)
    claims = _one_for_each_line(claims, ceilings)
    peer = _peer(context, _headroom(context, ceilings, claims, taken), claims)
    peer.what_if = what_if(account, ceilings, context.load)
    return peer, claims


def _one_for_each_line(
    claims: list[tuple[Rule, Claim]], ceilings: Ceilings
) -> list[tuple[Rule, Claim]]:
    """Join the kinds of overhead that the same lines have, since one edit takes them all away."""

    def lines(claim: Claim) -> set[tuple[str, int | None]]:
        is_sized = claim.gain and claim.takes and not claim.curable_share
        is_overhead = is_sized and claim.takes.keys() <= OVERHEAD
        return {(n.file, n.line) for n in claim.where if is_overhead and n.role == "time"}

    kept = sorted(claims, key=lambda pair: pair[1].gain or (1, 1), reverse=True)
    for (rule, larger), (other, smaller) in itertools.combinations(list(kept), 2):
        is_inside = lines(smaller) and lines(smaller) <= lines(larger)
        if is_inside and (rule, larger) in kept and (other, smaller) in kept:
            if rule.name in other.outranks:
                rule, larger, other, smaller = other, smaller, rule, larger
            kept.remove((other, smaller))
            larger.takes = {
                cause: larger.takes.get(cause, 0) + smaller.takes.get(cause, 0)
                for cause in larger.takes | smaller.takes
            }
            larger.gain = _gains(larger, ceilings)
    return [each for each in claims if each in kept]


def _gains(claim: Claim, ceilings: Ceilings) -> tuple[float, float]:
    partly = {cause: PARTLY * share for cause, share in claim.takes.items()}
    return ceilings.speedup(partly), ceilings.speedup(claim.takes)


def _headroom(
    context: DeviceContext,
    ceilings: Ceilings,
    claims: list[tuple[Rule, Claim]],
    taken: dict[Cause, float],
) -> Headroom | None:
    """Replay the device without all that its findings have `taken` from the ledger."""
    account = context.account
    if not account.profiled or account.profile.doubts:
        return None
    gains = [claim.gain[1] for _, claim in claims if claim.gain]
    left = 1 / max(gains, default=1)
    if taken and not len(gains) == len(claims) == 1:
        # A value that is no longer read is not copied either.
        if Cause.SYNC in taken:
            taken = taken | {Cause.COPY: account.share(Cause.COPY)}
        # What no measurement saw may be more of the same losses.
        unseen = context.share(Cause.UNEXPLAINED) if account.process.run else 0
        left = min(max(1 / ceilings.speedup(taken) - unseen, 1 - LARGEST_SHARE), left)
    busy = account.share(*WORKING) - sum(taken.get(cause, 0) for cause in WORKING)
    return Headroom(left, busy, ceilings.busiest(without_latency=Cause.QUEUED in taken))


def _peer(
    context: DeviceContext, headroom: Headroom | None, claims: list[tuple[Rule, Claim]]
) -> Peer:
    places = {
        cause: context.where(lines) for cause, lines in context.account.lines.items() if lines
    }
    if context.run is not None:
        built = [
            place for each in context.run.loaders[:1] for place in context.setting(each.built_at)
        ]
        places[Cause.COMPUTE] = built or context.model_call()
    for _, claim in claims[::-1]:  # A rule knows its cause's lines better, as those in a worker.
        places |= dict.fromkeys(claim.takes if claim.where else (), claim.where)
    operators = context.profile.operators
    accumulates = bool(
        operators and operators.steps and (operators.backward_passes or 0) > operators.steps
    )
    return Peer(
        context.account,
        places,
        headroom,
        context.is_eager,
        context.settings.input_in_graph,
        accumulates,
        compute_of(context),
    )
