"""Joins what was found on each device and among the ranks, and ranks it by the time to be saved."""

from dataclasses import dataclass

from whyidle.account.ceilings import speedup_without
from whyidle.account.result import Account
from whyidle.diagnose.examine import PARTLY, Examined
from whyidle.model.cause import WORKING, Cause
from whyidle.model.report import Finding
from whyidle.rules import RULES
from whyidle.rules.common.rule import Claim, Group, Peer, Rule

LARGEST_SYMPTOM = 2
COLD_CACHE_COST = 0.1  # Of a CPU's computing, where nearly all the time is lost. From benchmarks.
HOOKED = {Cause.INPUT, Cause.CHECKPOINT, Cause.EVALUATION, Cause.ROLLOUT, Cause.COMPILE, Cause.GC}


@dataclass
class Found:
    rule: Rule
    finding: Finding
    account: Account | None  # The device that loses most; none for a finding about the machine.
    is_idleness: bool  # Or else work that need not be done.
    would_not_help: list[str]
    summary: str | None
    needless_share: float | None


def find(parts: list[Examined], group: Group) -> list[Found]:
    made: dict[str, list[tuple[Peer | None, Claim]]] = {rule.name: [] for rule in RULES}
    for name, peer, claim in (each for part in parts for each in part.claims):
        made[name].append((peer, claim))
    for rule in RULES:
        made[rule.name] += rule.check_ranks(group) if rule.check_ranks else []
    ranked = sorted(
        (_merged(rule, made[rule.name]) for rule in RULES if made[rule.name]),
        key=lambda found: (not found.rule.comes_first, -_time_saved(found), -_lost(found)),
    )
    for found in list(ranked):
        symptoms = [
            n for n, other in enumerate(ranked) if _is_symptom(other, found, len(group.peers))
        ]
        if symptoms and symptoms[0] < ranked.index(found):
            ranked.remove(found)
            ranked.insert(symptoms[0], found)
    return ranked


def _is_symptom(other: Found, found: Found, devices: int) -> bool:
    if other.rule.name not in found.rule.outranks:
        return False
    if found.finding.at_most is None and not found.rule.check_ranks:
        return True  # A loss that could not be measured is not a small one.
    # What is lost by far more than this explains is no symptom of it. Among ranks, that is so
    # only of what every rank loses.
    is_general = not found.rule.check_ranks or len(other.finding.ranks) == devices
    return not (is_general and _time_saved(other) > LARGEST_SYMPTOM * _time_saved(found))


def _time_saved(found: Found) -> float:
    """At most, as a share. Other work may hide a loss, so this can differ from the share lost."""
    return _lost(found) if found.needless_share else 1 - 1 / (found.finding.at_most or 1)


def _lost(found: Found) -> float:
    return found.finding.share or 0


def _share(claim: Claim) -> float | None:
    return claim.estimate or sum(claim.takes.values()) or None


def _is_timed(account: Account, claim: Claim) -> bool:
    """Whether all of a loss was timed, where stack samples or a profiler's few steps can miss."""
    if claim.estimate is not None or claim.curable_share or account.is_sampled:
        return False
    run = account.process.run
    if run is None:
        return account.on_gpu
    is_unhooked = Cause.INPUT in claim.takes and (run.settings.input_in_graph or not run.loaders)
    # Beside a CPU's own computing, other work also costs it its caches and its cores.
    return account.on_gpu and claim.takes.keys() <= HOOKED and not is_unhooked


def _with_warm_caches(speedup: float, computing_share: float) -> float:
    """Allow for a CPU computing faster once the lost time no longer empties its caches."""
    left = 1 / speedup
    return 1 / (left - COLD_CACHE_COST * (1 - left) * min(computing_share, left))


def _merged(rule: Rule, made: list[tuple[Peer | None, Claim]]) -> Found:
    peer, claim = max(made, key=lambda pair: _share(pair[1]) or 0)
    share, gain = _share(claim), claim.gain
    if share and gain is None:
        gain = speedup_without(PARTLY * share), speedup_without(claim.needless_share or share)
    if gain and round(gain[1], 2) <= 1:
        gain = None  # The replay could not take it out.
    if gain and peer and not (peer.account.on_gpu or claim.needless_share):
        computing = peer.share(Cause.COMPUTE)
        gain = _with_warm_caches(gain[0], computing), _with_warm_caches(gain[1], computing)
    accounts = [each.account for each, _ in made if each]
    finding = Finding(
        rule=rule.name,
        share=share and round(share, 4),
        at_most=round(gain[1], 2) if gain else None,
        estimated=claim.estimate is not None,
        ranks=sorted({each.process.rank for each in accounts}) or sorted(claim.ranks) or [0],
        devices=claim.devices or list(dict.fromkeys(each.device for each in accounts)),
        where=claim.where,
        message=claim.message,
        evidence=claim.evidence,
        advice=claim.advice,
        fixes=claim.fixes,
        predicted=(round(gain[0], 2), round(gain[1], 2)) if gain else None,
        is_ceiling=bool(gain and peer and _is_timed(peer.account, claim)),
    )
    is_idleness = claim.takes.keys().isdisjoint(WORKING)
    return Found(
        rule,
        finding,
        peer.account if peer else None,
        is_idleness,
        claim.would_not_help,
        claim.summary,
        claim.needless_share,
    )
