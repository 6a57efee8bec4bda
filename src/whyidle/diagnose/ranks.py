"""What the report says of a job's ranks together."""

import re
from collections.abc import Iterable

import msgspec

from whyidle.account.ceilings import LARGEST_SHARE
from whyidle.account.lockstep import lateness
from whyidle.account.result import Account
from whyidle.model.cause import Cause
from whyidle.model.report import Collectives, DeviceReport, Throughput, WhatIf
from whyidle.rules.common.rule import Group, Peer

MOST_RUNS_NAMED = 6


def group_of(peers: list[Peer], notes: list[str]) -> Group:
    """Processes that merely run side by side wait for nobody."""
    accounts = [each.account for each in peers]
    meet = all(
        each.profile.rank_steps or (each.pace and each.process.world_size) for each in accounts
    )
    return Group(peers, lateness(accounts) if meet and len(accounts) > 1 else None, notes)


def named(ranks: Iterable[int]) -> str:
    """Such as 'Ranks 1, 4–7'."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    text = ", ".join("–".join(map(str, run)) for run in runs[:MOST_RUNS_NAMED])
    return (
        f"Rank{'s' * (runs != [runs[0][:1]])} {text}{' and others' * (len(runs) > MOST_RUNS_NAMED)}"
    )


def notes_on(accounts: list[Account]) -> list[str]:
    steps = {each.process.rank: each.throughput.steps or 0 for each in accounts}
    world = max((each.process.world_size or 0 for each in accounts), default=0)
    is_live = any(each.pace for each in accounts)
    notes = []
    if (missing := set(range(world)) - steps.keys()) and (is_live or len(steps) > 1):
        notes.append(
            f"{named(missing)} of {world} {'are' if len(missing) > 1 else 'is'} missing here. "
            "Rates are of the others, and a missing rank may be the late one."
        )
    for obstacle in dict.fromkeys(each.obstacle for each in accounts if each.obstacle):
        ranks = {each.process.rank for each in accounts if each.obstacle == obstacle}
        notes.append(f"{named(ranks)}: " * (len(steps) > 1) + obstacle)
    most = max(steps.values(), default=0)
    if is_live and (short := [rank for rank, count in steps.items() if count < most - 1]):
        notes.append(
            f"{named(short)} recorded fewer steps than the others' {most:,}, as a rank that was "
            f"killed does."
        )
    return notes


def distinct(notes: Iterable[str], ranks: int) -> list[str]:
    """Of the notes that many ranks make, with only their figures apart, the first."""
    first: dict[str, str] = {}
    for note in notes:
        first.setdefault(re.sub(r"[\d.,]+", "", note) if ranks > 1 else note, note)
    return list(first.values())


def split_collectives(devices: list[DeviceReport], group: Group) -> None:
    if group.lateness is None:
        return
    by_place = {(each.rank, each.id): each for each in devices}
    for peer, waiting_ns in zip(group.peers, group.lateness.waiting_ns.tolist(), strict=True):
        exposed_ns = peer.share(Cause.COMMUNICATION) * peer.step_ns
        transfer_ms = (
            round(max(exposed_ns - waiting_ns, 0) / 1e6, 3)
            if peer.account.profile.rank_steps
            else None
        )
        device = by_place[peer.account.process.rank, peer.account.device]
        device.collectives = Collectives(round(waiting_ns / 1e6, 3), transfer_ms)


def what_if(group: Group) -> WhatIf | None:
    """Ranks step together, so the job then takes as long as the longest one's own work."""
    known = [msgspec.structs.astuple(each.what_if) for each in group.peers if each.what_if]
    if not known or len(known) < len(group.peers):
        return None
    # A rank's own replay keeps its waits for the others.
    waits_ns = group.lateness.waiting_ns.tolist() if group.lateness else [0] * len(known)
    waits = [ns / (peer.step_ns or 1) for ns, peer in zip(waits_ns, group.peers, strict=True)]

    def together(gains: tuple[float, ...]) -> float:
        longest = max(1 / gain - wait for gain, wait in zip(gains, waits, strict=True))
        return round(1 / max(longest + min(waits), 1 - LARGEST_SHARE), 2)

    gpu, unlimited, cpu, cores = zip(*known, strict=True)
    return WhatIf(
        together(gpu),
        together(unlimited),
        together(cpu),
        None if None in cores else together(cores),
    )


def throughput(accounts: list[Account], was_watched: bool) -> Throughput:
    """Ranks step together, and their samples add up."""
    ranks = list({each.process.rank: each.throughput for each in accounts}.values())
    if not ranks:
        return Throughput(steps=0 if was_watched else None)
    timed = [each for each in ranks if each.step_ms] or ranks

    def total(rates: list[float | None]) -> float | None:
        return None if None in rates else sum(filter(None, rates))

    return msgspec.structs.replace(
        max(timed, key=lambda each: (each.steps or 0, each.step_ms or 0)),
        samples_per_s=total([each.samples_per_s for each in timed]),
        tokens_per_s=total([each.tokens_per_s for each in timed]),
    )
