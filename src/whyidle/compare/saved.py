"""Compares saved runs or traces: throughput over all their phases, and what moved."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from whyidle.account.result import Account
from whyidle.compare import moved, noise
from whyidle.compare.wording import outcome_of, pace_text
from whyidle.diagnose.examine import Examined
from whyidle.diagnose.verdict import conclude
from whyidle.model.comparison import Comparison, PhaseChange
from whyidle.model.errors import InputError
from whyidle.model.report import Report, Throughput
from whyidle.model.stacks import Stacks
from whyidle.model.tuning import Unit
from whyidle.tune.proof import Gain
from whyidle.tune.work import Work, common_unit

SAME_EDGE = 0.03  # Phases that begin this close, as a share of the work, are taken as one.
NOT_COMPARED = (
    "Results were not compared, and two runs differ by more than two jobs that take turns. "
    "For both, use: whyidle compare --since HEAD -- COMMAND"
)


@dataclass
class SavedRun:
    parts: list[Examined]  # Its ranks' traces, or its machines' recordings.
    stacks: Stacks | None

    def __post_init__(self) -> None:
        self.report: Report = conclude(self.parts)
        self.accounts = [each for part in self.parts for each in part.accounts]

    @property
    def slowest(self) -> Account:
        timed = [n for n in self.accounts if n.steps_ns is not None and n.throughput.step_ms]
        return max(timed, key=lambda each: each.throughput.step_ms or 0)

    @property
    def is_timed(self) -> bool:
        return any(n.steps_ns is not None and n.throughput.step_ms for n in self.accounts)

    @property
    def devices(self) -> int:
        return max(len(self.accounts), *(each.process.world_size or 0 for each in self.accounts))

    def progress(self, unit: Unit) -> tuple[np.ndarray, np.ndarray]:
        """Return the work done and the seconds taken at its start and at each phase's end."""
        rates = self.report.throughput
        per_sample = (
            (rates.tokens_per_s or 0) / (rates.samples_per_s or 1) if unit == "tokens" else 1
        )
        phases = [
            (each.steps or 1, each.step_ms, each.samples_per_s or 0)
            for each in self.report.phases
            if each.step_ms and (each.samples_per_s or unit == "steps")
        ] or [(1, rates.step_ms or 1, rates.samples_per_s or 0)]
        seconds = [steps * step_ms / 1e3 for steps, step_ms, _ in phases]
        per_s = [1e3 / ms if unit == "steps" else rate * per_sample for _, ms, rate in phases]
        return np.cumsum([0, *np.multiply(per_s, seconds)]), np.cumsum([0, *seconds])


def compare(sides: list[list[SavedRun]], names: tuple[str, str]) -> Comparison:
    for runs, name in zip(sides, names, strict=True):
        runs[:] = [each for each in runs if each.is_timed]
        if not runs:
            raise InputError(
                f"{name} has no timed steps. Record a longer run, or a trace that holds optimizer "
                "steps or step markers."
            )
    before, after = newest = [runs[0] for runs in sides]
    unit = common_unit(*(_work(each.report.throughput, each.slowest) for each in newest))
    curves = [[each.progress(unit) for each in runs] for runs in sides]
    work = min(done[-1] for side in curves for done, _ in side)

    def seconds(begin: float, end: float) -> list[list[float]]:
        return [
            [float(np.diff(np.interp([begin, end], *each))[0]) for each in side] for side in curves
        ]

    times_s = seconds(0, work)
    speedup = statistics.geometric_mean(times_s[0]) / statistics.geometric_mean(times_s[1])
    gain = Gain(speedup, noise.half_width([[n.parts for n in runs] for runs in sides], times_s))
    step_work = (
        _rate(before.report.throughput, unit) * (before.report.throughput.step_ms or 1) / 1e3
    )
    spans_ms = [1e3 * step_work / _rate(each.report.throughput, unit) for each in newest]
    accounts = [each.slowest for each in newest]
    result = Comparison(
        outcome=outcome_of(gain),
        speedup=round(speedup, 3),
        interval=gain.interval,
        summary=f"{pace_text(gain)}, in {unit} a second.",
        unit=unit,
        before=before.report.throughput,
        after=after.report.throughput,
        verdicts=(before.report.verdict, after.report.verdict),
        causes=moved.causes(accounts, spans_ms),
        notes=[NOT_COMPARED],
        devices=(before.devices, after.devices),
        names=names,
        runs=(len(sides[0]), len(sides[1])),
        first_finding=next(iter(after.report.findings), None),
    )
    if before.stacks is not None and after.stacks is not None:
        result.lines = moved.lines(accounts, [before.stacks, after.stacks], spans_ms)
    edges = [0.0]
    for edge in sorted(n for side in curves for n in side[0][0][1:-1]):
        edges += [edge] * bool(edges[-1] + SAME_EDGE * work < edge < (1 - SAME_EDGE) * work)
    for begin, end in zip(edges, [*edges[1:], work], strict=True) if edges[1:] else ():
        old_ms, new_ms = (
            1e3 * statistics.fmean(n) * step_work / (end - begin) for n in seconds(begin, end)
        )
        name = f"steps {round(begin / step_work) + 1:,} to {round(end / step_work):,}"
        result.phases.append(
            PhaseChange(name, "step", round(old_ms, 3), round(new_ms, 3), round(old_ms / new_ms, 3))
        )
    _add_caveats(result, before, after)
    return result


def _add_caveats(result: Comparison, before: SavedRun, after: SavedRun) -> None:
    is_whole = all(each.devices == len(each.accounts) for each in (before, after))
    if before.devices != after.devices and result.unit != "steps" and is_whole:
        result.scaling_efficiency = round((result.speedup or 0) * before.devices / after.devices, 3)
        result.summary += (
            f" From {before.devices} to {after.devices} devices, that is a scaling efficiency "
            f"of {result.scaling_efficiency:.0%}."
        )
    elif not is_whole and result.unit != "steps":
        result.notes.append("Some ranks are missing, so the rates are not the whole job's.")
    if (before.parts[0].job is None) != (after.parts[0].job is None):
        result.notes.append("One is a trace, and its profiler slowed it down.")
    if result.unit == "steps":
        result.notes.append("Samples were not counted, so this assumes equal work in each step.")
        if mismatch := _other_work(before, after):
            result.outcome, result.speedup, result.interval = "rejected", None, None
            result.summary = f"Steps a second cannot be compared: {mismatch}."
            result.causes, result.lines, result.phases = [], [], []
            result.notes = ["Record both with whyidle run, which counts samples."]


def _rate(throughput: Throughput, unit: Unit) -> float:
    if unit == "steps":
        return 1000 / (throughput.step_ms or math.inf)
    return (throughput.tokens_per_s if unit == "tokens" else throughput.samples_per_s) or 0


def _work(rates: Throughput, account: Account) -> Work:
    """Return the work of one second."""
    tokens, run = rates.tokens_per_s or 0, account.process.run
    steps = run.steps.take(run.steps.tokens > 0) if run else None
    padding = steps.positions.sum() / steps.tokens.sum() if steps is not None and len(steps) else 1
    return Work(1, rates.samples_per_s or 0, tokens, tokens * float(padding))


def _other_work(before: SavedRun, after: SavedRun) -> str | None:
    if before.devices != after.devices:
        return f"one ran on {before.devices} devices and the other on {after.devices}"
    sizes = [each.slowest.usual_leading_size() for each in (before, after)]
    if all(sizes) and sizes[0] != sizes[1]:
        return f"the batches seem to differ in size ({sizes[0]} and {sizes[1]})"
    return None
