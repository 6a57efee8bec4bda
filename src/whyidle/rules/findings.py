"""Runs every rule on every device, and ranks what they find by the time it loses."""

from dataclasses import dataclass

from whyidle.account.result import Account
from whyidle.model.cause import WORKING
from whyidle.model.report import Finding
from whyidle.rules import RULES
from whyidle.rules.rule import Case, Claim, Rule, Scene

LARGEST_SHARE = 0.999


@dataclass
class Found:
    rule: Rule
    finding: Finding
    account: Account | None  # The device that loses most; none for a finding about the machine.
    is_idleness: bool  # Or else work that need not be done.
    would_not_help: list[str]


def find(scene: Scene) -> list[Found]:
    recording, accounts, notes = scene.recording, scene.accounts, scene.notes
    claims: dict[Rule, list[tuple[Account | None, Claim]]] = {}
    for account in accounts:
        if account.ledger is None or account.obstacle:
            continue
        ledger, most = account.ledger, account.most_idle_share
        left = {cause: min(ledger.share(cause), most) for cause in ledger.causes_ns}
        case = Case(recording, account, accounts, left, notes)
        for rule in RULES:
            if rule.check and (claim := rule.check(case)):
                claims.setdefault(rule, []).append((account, claim))
                for cause, share in claim.takes.items():
                    left[cause] = max(case.share(cause) - share, 0)
    for rule in RULES:
        if rule not in claims and rule.check_machine and (claim := rule.check_machine(scene)):
            claims[rule] = [(None, claim)]
    ranked = sorted(
        (_merged(rule, made) for rule, made in claims.items()),
        key=lambda found: (not found.rule.comes_first, -(found.finding.share or 0)),
    )
    for found in list(ranked):
        symptoms = [n for n, other in enumerate(ranked) if other.rule.name in found.rule.outranks]
        if symptoms and symptoms[0] < ranked.index(found):
            ranked.remove(found)
            ranked.insert(symptoms[0], found)
    return ranked


def _share(claim: Claim) -> float | None:
    return claim.estimate or sum(claim.takes.values()) or None


def _merged(rule: Rule, made: list[tuple[Account | None, Claim]]) -> Found:
    account, claim = max(made, key=lambda pair: _share(pair[1]) or 0)
    share = _share(claim)
    finding = Finding(
        rule=rule.name,
        share=share and round(share, 4),
        at_most=share and round(1 / (1 - min(share, LARGEST_SHARE)), 2),
        estimated=claim.estimate is not None,
        ranks=sorted({each.process.rank if each else 0 for each, _ in made}),
        devices=claim.devices or list(dict.fromkeys(each.device for each, _ in made if each)),
        where=claim.where,
        message=claim.message,
        evidence=claim.evidence,
        advice=claim.advice,
        fixes=claim.fixes,
    )
    return Found(
        rule, finding, account, claim.takes.keys().isdisjoint(WORKING), claim.would_not_help
    )
