"""How much faster the job could be without all of its findings."""

import math

from whyidle.account.ceilings import LARGEST_SHARE
from whyidle.diagnose.findings import Found
from whyidle.model.cause import Cause
from whyidle.model.report import Ceiling
from whyidle.rules.common.rule import Peer

ROUNDING = 0.01  # Of a finding's own ceiling.


def ceiling_of(found: list[Found], peers: list[Peer]) -> Ceiling | None:
    """Take each kind of loss off the time in turn: a device's own, the ranks', needless work."""
    measured = [each.headroom for each in peers if each.headroom]
    if not measured:
        return None
    own = min(measured, key=lambda each: each.left)
    computing = [each.share(Cause.COMPUTE) for each in peers]
    left = own.left
    # A rank's own replay keeps its collectives as they were, so their loss comes on top.
    sized = [each for each in found if each.finding.at_most and not each.finding.estimated]
    if shared := sum(each.finding.share or 0 for each in sized if each.rule.check_ranks):
        transfers = [each.finding for each in sized if each.rule.name == "exposed-communication"]
        left = min(left - sum(each.share or 0 for each in transfers), 1 - shared)
        left = max(left, min(computing))
    if needless := [each.needless_share for each in found if each.needless_share]:
        work = max(*needless, *computing)
        left -= work * (1 - math.prod(1 - each / work for each in needless))
    # Without all the findings, a job gains no less than without any one of them.
    singly = [each.finding.at_most or 1 for each in found]
    at_most = max([1 / max(left, 1 - LARGEST_SHARE), *singly])
    # Where the findings claim all the time, nothing shows how long the step would then take.
    if at_most == 1 or left <= 1 - LARGEST_SHARE:
        return Ceiling(None, None, own.busy_at_most and round(own.busy_at_most, 3))
    # How busy the device would be is known only where its own replay gave the figure.
    is_replayed = not shared and at_most <= 1 / own.left + ROUNDING
    busy_then = own.busy_at_most and min(own.busy / own.left, own.busy_at_most)
    figures = at_most, busy_then if is_replayed else None, own.busy_at_most
    return Ceiling(*(each and round(each, 3) for each in figures))
