"""Compares two recordings: throughput with an interval, and the causes that moved."""

import math

import numpy as np

from whyidle.account.result import Account
from whyidle.diagnose.examine import Examined
from whyidle.diagnose.verdict import conclude
from whyidle.model.cause import Cause
from whyidle.model.errors import InputError
from whyidle.model.report import Throughput
from whyidle.model.tuning import CauseChange, Comparison, Outcome, Unit
from whyidle.tune.proof import Gain, student_quantile
from whyidle.tune.work import Work, common_unit

# Neighbouring steps are alike, so the spread is taken between blocks of them.
BLOCKS = 8
# Two runs of one job differ by more than the steps of either show. As a standard deviation:
BETWEEN_RUNS = 0.075
# What is assumed of steps too few to show their spread.
UNSEEN_SPREAD = 0.1

ONE_RUN_EACH = (
    "Two runs of one job differ by chance, so a change under about 20% cannot be shown. To prove "
    "a smaller one, use whyidle tune, with --vary for a flag of the job's own."
)


def compare(before: list[Examined], after: list[Examined]) -> Comparison:
    accounts = [[each for part in side for each in part.accounts] for side in (before, after)]
    reports = [conclude(side) for side in (before, after)]
    timed = [_slowest(each, side) for each, side in zip(accounts, ("first", "second"), strict=True)]
    rates = [report.throughput for report in reports]
    unit = common_unit(*(_work(rate, each) for rate, each in zip(rates, timed, strict=True)))
    speedup = (_rate(rates[1], unit) or 0) / (_rate(rates[0], unit) or math.inf)
    gain = Gain(speedup, math.hypot(*map(_half_width, timed)))
    outcome: Outcome = "faster" if gain.low > 1 else "slower" if gain.high < 1 else "no-difference"
    figures = f"{speedup:.2f}× as many {unit} a second ({gain.low:.2f} to {gain.high:.2f})"
    result = Comparison(
        outcome=outcome,
        speedup=round(speedup, 3),
        interval=gain.interval,
        summary=f"{outcome.capitalize().replace('-', ' ')}: {figures}.",
        unit=unit,
        before=rates[0],
        after=rates[1],
        verdicts=(reports[0].verdict, reports[1].verdict),
        causes=_causes(timed, rates[0].step_ms or 0, speedup),
        notes=[ONE_RUN_EACH],
    )
    counts = result.devices = _devices(accounts[0]), _devices(accounts[1])
    is_whole = counts == (len(accounts[0]), len(accounts[1]))
    if counts[0] != counts[1] and unit != "steps" and is_whole:
        result.scaling_efficiency = round(speedup * counts[0] / counts[1], 3)
        result.summary += (
            f" From {counts[0]} to {counts[1]} devices, that is a scaling efficiency "
            f"of {result.scaling_efficiency:.0%}."
        )
    elif not is_whole and unit != "steps":
        result.notes.append("Some ranks are missing, so the rates are not the whole job's.")
    if (before[0].job is None) != (after[0].job is None):
        result.notes.append("One is a trace, and its profiler slowed it down.")
    if unit == "steps":
        result.notes.append("Samples were not counted, so this assumes equal work in each step.")
        if mismatch := _other_work(accounts, timed):
            result.outcome, result.speedup, result.interval = "rejected", None, None
            result.summary = f"Steps a second cannot be compared: {mismatch}."
            result.causes, result.notes = (
                [],
                ["Record both with whyidle run, which counts samples."],
            )
    return result


def _devices(accounts: list[Account]) -> int:
    return max(len(accounts), *(each.process.world_size or 0 for each in accounts))


def _slowest(accounts: list[Account], side: str) -> Account:
    timed = [each for each in accounts if each.steps_ns is not None and each.throughput.step_ms]
    if not timed:
        raise InputError(
            f"The {side} recording has no timed steps. Record a longer run, or a trace that holds "
            "optimizer steps or step markers."
        )
    return max(timed, key=lambda each: each.throughput.step_ms or 0)


def _rate(throughput: Throughput, unit: Unit) -> float | None:
    if unit == "steps":
        return 1000 / throughput.step_ms if throughput.step_ms else None
    return throughput.tokens_per_s if unit == "tokens" else throughput.samples_per_s


def _work(rates: Throughput, account: Account) -> Work:
    """In a second."""
    tokens, run = rates.tokens_per_s or 0, account.process.run
    steps = run.steps.take(run.steps.tokens > 0) if run else None
    padding = steps.positions.sum() / steps.tokens.sum() if steps is not None and len(steps) else 1
    return Work(1, rates.samples_per_s or 0, tokens, tokens * float(padding))


def _half_width(account: Account) -> float:
    """Of one recording's 95% interval, as a logarithm."""
    assert account.steps_ns is not None
    blocks = np.array_split(account.steps_ns, min(BLOCKS, len(account.steps_ns)))
    means = np.array([block.mean() for block in blocks])
    within = 1.96 * UNSEEN_SPREAD
    if len(means) > 2:
        error = float(means.std(ddof=1) / means.mean()) / math.sqrt(len(means))
        within = student_quantile(0.025, len(means) - 1) * error
    return math.hypot(within, 1.96 * BETWEEN_RUNS)


def _causes(timed: list[Account], step_ms: float, speedup: float) -> list[CauseChange]:
    if timed[0].ledger is None or timed[1].ledger is None or timed[0].profiled != timed[1].profiled:
        return []

    def spent_ms(account: Account, cause: Cause, span_ms: float) -> float | None:
        seen = account.ledger and cause in account.ledger.causes_ns
        return round(account.ledger.share(cause) * span_ms, 3) if account.ledger and seen else None

    changes = [
        CauseChange(
            cause.label,
            spent_ms(timed[0], cause, step_ms),
            spent_ms(timed[1], cause, step_ms / speedup),
        )
        for cause in timed[0].ledger.causes_ns | timed[1].ledger.causes_ns
    ]
    return sorted(changes, key=lambda each: -abs((each.after_ms or 0) - (each.before_ms or 0)))


def _other_work(accounts: list[list[Account]], timed: list[Account]) -> str | None:
    first, second = map(_devices, accounts)
    if first != second:
        return f"one ran on {first} devices and the other on {second}"
    sizes = [each.usual_leading_size() for each in timed]
    if all(sizes) and sizes[0] != sizes[1]:
        return f"the batches seem to differ in size ({sizes[0]} and {sizes[1]})"
    return None
