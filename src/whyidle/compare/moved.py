"""Which causes and which lines took more or less time in the later version."""

from collections import defaultdict

from whyidle.account.result import Account
from whyidle.model.cause import Cause
from whyidle.model.comparison import CauseChange, LineChange
from whyidle.model.stacks import Frame, Stacks

MOST_LINES = 6
LEAST_SHARE = 0.03

Causes = tuple[Cause, ...]


def _are_comparable(accounts: list[Account]) -> bool:
    return all(each.ledger for each in accounts) and accounts[0].profiled == accounts[1].profiled


def _times_ms(account: Account, span_ms: float, without: Causes) -> dict[Cause, float]:
    assert account.ledger is not None
    whole_ms = span_ms / (1 - account.share(*without) or 1)
    kept = (each for each in account.ledger.causes_ns if each not in without)
    return {cause: round(account.share(cause) * whole_ms, 3) for cause in kept}


def causes(
    accounts: list[Account], spans_ms: list[float], without: Causes = ()
) -> list[CauseChange]:
    """Share out each version's time for equal work as its ledger does. The largest change first."""
    if not _are_comparable(accounts):
        return []
    before, after = (
        _times_ms(each, ms, without) for each, ms in zip(accounts, spans_ms, strict=True)
    )
    changes = [CauseChange(n.label, before.get(n), after.get(n)) for n in before | after]
    return sorted(changes, key=lambda each: -abs((each.after_ms or 0) - (each.before_ms or 0)))


def lines(
    accounts: list[Account], stacks: list[Stacks], spans_ms: list[float], without: Causes = ()
) -> list[LineChange]:
    """Match lines by their text, since an edit changes their numbers."""
    if not _are_comparable(accounts):
        return []
    frames: dict[str, Frame] = {}
    before, after = times_ms = [defaultdict[str, float](float) for _ in accounts]
    for account, own, span_ms, by_code in zip(accounts, stacks, spans_ms, times_ms, strict=True):
        for cause, cause_ms in _times_ms(account, span_ms, without).items():
            weights = account.lines.get(cause, {})
            each_ms = cause_ms / (sum(weights.values()) or 1)
            for stack, weight in weights.items():
                if (frame := _line_of(own, stack)) and frame.code:
                    frames[frame.code] = frame
                    by_code[frame.code] += weight * each_ms
    changes = {code: abs(after.get(code, 0) - before.get(code, 0)) for code in frames}
    moved = [code for code in frames if changes[code] >= LEAST_SHARE * max(spans_ms)]
    return [
        LineChange(
            frames[code].file,
            frames[code].line,
            code,
            *(round(n[code], 3) if code in n else None for n in times_ms),
        )
        for code in sorted(moved, key=lambda each: -changes[each])[:MOST_LINES]
    ]


def _line_of(stacks: Stacks, stack: int) -> Frame | None:
    """Return the user's innermost line, unless that only calls a library's training loop."""
    frames = [each for each in stacks.walk(stack) if each.is_worth_naming]
    own = [each for each in frames if each.origin == "user"]
    is_outer = len(own) < 2 and frames[-1:] == own
    return next(iter(frames if is_outer else own), None)
