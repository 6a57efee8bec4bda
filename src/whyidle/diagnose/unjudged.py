"""What can still be said where sensors or stack samples support no finding."""

from pathlib import PurePath

from whyidle.model.cause import Cause
from whyidle.rules.common.rule import MachineContext, numbered

MOST_LINES = 3


def summary(context: MachineContext) -> str:
    shown = _utilization(context)
    if not context.accounts:
        return (
            f"{shown or 'There is no reading of utilisation'}. The cause cannot be told from this."
        )
    if not any(each.lines for each in context.accounts):
        return f"{shown or 'Only the host was read'}. Without stacks, the cause cannot be told."
    clear = "stacks show no time lost to input, saving, evaluation or logging"
    return f"{shown}; {clear}." if shown else f"The {clear}."


def _utilization(context: MachineContext) -> str | None:
    read = [view for view in context.job_views if view.utilization is not None]
    if not read:
        return None
    shares = [view.utilization or 0 for view in read]
    low, high = f"{min(shares):.0%}", f"{max(shares):.0%}"
    count = len(read[0].samples)
    basis = f"on average over {count:,} readings" if count > 1 else "in this one reading"
    amount = low if low == high else f"{low} to {high}"
    return f"{numbered(read)} {'are' if len(read) > 1 else 'is'} {amount} busy {basis}"


def heaviest_lines(context: MachineContext) -> list[str]:
    lines = context.accounts[0].lines.get(Cause.UNEXPLAINED, {}) if context.accounts else {}
    places = [place for place in context.where(lines) if place.role == "time"][:MOST_LINES]
    named = [f"{PurePath(place.file).name}:{place.line} ({place.code})" for place in places]
    return [f"The host spends most time at {', '.join(named)}."] if named else []
