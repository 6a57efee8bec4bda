"""Turns the two jobs' turns into a gain for each phase, for a steady step and for the whole run."""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from whyidle.account.phases import change_point
from whyidle.compare.starts import Start, Turn
from whyidle.model.comparison import PhaseChange
from whyidle.model.tuning import Unit
from whyidle.tune import proof
from whyidle.tune.proof import Design, Gain, Pair

FEWEST_PAIRS = 3
NEW_RATIO = 1.3  # A lasting change of this much in the gain begins a phase.
CLEAR_ERRORS = 6
RECURRING_COMPILES = 0.2  # As a share of the turns.
# One evaluation or save is timed once, so this much is assumed of its noise.
LEAST_PAUSE_DEVIATION = 0.08
# Two start-ups of one program differ by up to this share and these seconds.
STARTUP_SPREAD, STARTUP_SPREAD_S = 0.4, 0.5
PAUSES: dict[str, Callable[[Turn], int]] = {
    "evaluation": lambda turn: turn.totals.evaluation_ns,
    "saving": lambda turn: turn.totals.checkpoint_ns,
}

Round = tuple[Start, Start]  # Of the old version and the new.


@dataclass
class Speed:
    rounds: list[Round]
    design: Design
    unit: Unit  # Steps, where both versions do the same in one.

    def __post_init__(self) -> None:
        turns = [
            [n for each in side for n in each.turns] for side in zip(*self.rounds, strict=True)
        ]
        shares = [np.mean([n.totals.compile_count > 0 for n in each] or 0) for each in turns]
        self._compiles_once = [bool(each < RECURRING_COMPILES) for each in shares]
        old = turns[0]
        self._step_work = sum(n.work.in_unit(self.unit) for n in old) / max(
            sum(n.work.steps for n in old), 1
        )
        self.first_steps, self.is_by_epoch = self._end_of_first_phase()

    def _pair(self, *turns: Turn) -> Pair:
        """Return the work and the training time of two turns, with the work in the old steps."""
        figures = []
        for turn, compiles_once in zip(turns, self._compiles_once, strict=True):
            paused_ns = (
                sum(of(turn) for of in PAUSES.values()) + turn.totals.compile_ns * compiles_once
            )
            work = turn.work.in_unit(self.unit) / self._step_work
            figures += [work, max(turn.took_s - paused_ns / 1e9, turn.took_s / 1000)]
        return Pair(*figures)

    def _pairs(self, rounds: list[Round], after_step: float, until_step: float) -> list[Pair]:
        by_round = [
            [
                self._pair(a, b)
                for a, b in zip(old.turns, new.turns, strict=False)
                if after_step < a.last_step <= until_step
            ]
            for old, new in rounds
        ]
        by_round = [[each for each in pairs if all(each)] for pairs in by_round]
        if self.design == "starts" and rounds is self.rounds:
            return [proof.total(pairs) for pairs in by_round if pairs]
        return [each for pairs in by_round for each in pairs]

    def _end_of_first_phase(self) -> tuple[int, bool]:
        """Return the step after which the run is steady, or 0, and whether an epoch ends there."""
        old = self.rounds[0][0]
        for before, turn in zip([None, *old.turns], old.turns, strict=False):
            if turn.totals.epoch_count:
                is_at_edge = (
                    before and old.latest.loader and before.last_step == old.latest.epoch_steps
                )
                step = before.last_step if before and is_at_edge else turn.last_step
                return (
                    (step, True)
                    if len(self._pairs(self.rounds, step, math.inf)) >= FEWEST_PAIRS
                    else (0, False)
                )
        ratios = np.array([each.log_ratio for each in self._pairs(self.rounds[:1], 0, math.inf)])
        places = range(FEWEST_PAIRS, len(ratios) - 2 * FEWEST_PAIRS + 1)
        if not places or self.design == "starts":
            return 0, False
        place = change_point(ratios, np.array(places))
        early, late = ratios[:place], ratios[place:]
        change = abs(np.median(late) - np.median(early))
        # The best of many places stands out by chance too, so it must do so by far.
        error = math.sqrt((early.var() * place + late.var() * len(late)) / (len(ratios) - 2))
        is_clear = change > max(
            math.log(NEW_RATIO), CLEAR_ERRORS * error * math.sqrt(1 / place + 1 / len(late))
        )
        return (old.turns[place - 1].last_step if is_clear else 0), False

    @functools.cached_property
    def steady_pairs(self) -> list[Pair]:
        return self._pairs(self.rounds, self.first_steps, math.inf)

    def _pauses_s(self, of: Callable[[Turn], int]) -> tuple[float, float, int]:
        """Return each version's time in one kind of pause for an old step, and their count."""
        seconds, counts = [], []
        for side in zip(*self.rounds, strict=True):
            took_ns = work = count = 0.0
            for start in (each for each in side if each.turns):
                paused = [each for each in start.turns if of(each)]
                steps = float(start.steps)
                if (
                    paused and not start.has_ended
                ):  # The steps since the last one have not paid yet.
                    steps = max(paused[-1].last_step, steps * len(paused) / (len(paused) + 1))
                per_step = sum(n.work.in_unit(self.unit) for n in start.turns) / sum(
                    n.work.steps for n in start.turns
                )
                work += steps * per_step / self._step_work
                took_ns, count = took_ns + sum(map(of, paused)), count + len(paused)
            seconds.append(took_ns / 1e9 / (work or 1))
            counts.append(int(count))
        return seconds[0], seconds[1], min(filter(None, counts), default=0)

    def steady_s(self) -> tuple[float, float]:
        """Return each version's time for an old step, with its share of the pauses."""
        parts = [step_s(self.steady_pairs), *(self._pauses_s(of) for of in PAUSES.values())]
        return sum(each[0] for each in parts), sum(each[1] for each in parts)

    def _chance_gap(self) -> float:
        sides = (
            [n for each in side for n in each.turns] for side in zip(*self.rounds, strict=True)
        )
        return proof.chance_gap(*([(n.took_s, n.totals) for n in each] for each in sides))

    def steady_gain(self, with_chance: bool = True) -> Gain:
        pairs, (before_s, after_s) = self.steady_pairs, self.steady_s()
        if len(pairs) < FEWEST_PAIRS:
            return Gain(before_s / after_s, math.inf)
        deviation = max(statistics.stdev(each.log_ratio for each in pairs), LEAST_PAUSE_DEVIATION)
        widths = [proof.gain_of(pairs, self.design).half_width, self._chance_gap() * with_chance]
        for paused_before_s, paused_after_s, count in map(self._pauses_s, PAUSES.values()):
            share = max(paused_before_s / before_s, paused_after_s / after_s)
            widths.append(3 * deviation * share / math.sqrt(count or 1))
        return Gain(before_s / after_s, math.hypot(*widths))

    def once_s(self) -> dict[str, list[float]]:
        """Return each version's time for what happens once in a run. Other load only adds to it."""
        sides = list(zip(*self.rounds, strict=True))
        compiling = [
            sum(n.totals.compile_ns for n in side[0].turns) / 1e9 * once
            for side, once in zip(sides, self._compiles_once, strict=True)
        ]
        endings = [[each.ending_s for each in side if each.ending_s is not None] for side in sides]
        times_s = {"start-up": [min(each.startup_s for each in side) for side in sides]}
        times_s |= {"later compiling": compiling} if any(compiling) else {}
        return times_s | ({"after the last step": list(map(min, endings))} if all(endings) else {})

    def first_pairs(self) -> list[Pair]:
        return self._pairs(self.rounds, 0, self.first_steps)

    def run_gain(self, steps: list[float]) -> Gain:
        """Return the gain over whole runs, each of so many of the old version's steps."""
        once, steady_s = self.once_s(), self.steady_s()
        once_s = [sum(each[side] for each in once.values()) for side in (0, 1)]
        training_s = [each * count for each, count in zip(steady_s, steps, strict=True)]
        width = self.steady_gain().half_width
        if first := self.first_pairs():
            extra_s = np.subtract(step_s(first), step_s(self.steady_pairs)).tolist()
            training_s = [
                n + self.first_steps * each for n, each in zip(training_s, extra_s, strict=True)
            ]
            own = (
                proof.gain_of(first, self.design).half_width if len(first) >= FEWEST_PAIRS else 0.5
            )
            width = max(width, own * self.first_steps / max(*steps, 1))
        totals_s = [sum(each) for each in zip(once_s, training_s, strict=True)]
        spread_s = STARTUP_SPREAD * min(once_s) + STARTUP_SPREAD_S + width * min(training_s)
        return Gain(totals_s[0] / totals_s[1], math.log(1 + spread_s / min(totals_s)))

    def phases(self) -> list[PhaseChange]:
        names = (
            ("first epoch", "later epochs")
            if self.is_by_epoch
            else (f"steps to {self.first_steps:,}", "later steps")
        )
        rows = []
        for name, pairs in zip(names, (self.first_pairs(), self.steady_pairs), strict=True):
            if pairs:
                row = _phase(name if self.first_steps else "training", "step", *step_s(pairs))
                row.interval = (
                    proof.gain_of(pairs, self.design).interval
                    if len(pairs) >= FEWEST_PAIRS
                    else None
                )
                rows.append(row)
        pauses = {name: self._pauses_s(of) for name, of in PAUSES.items()}
        rows += [_phase(name, "step", *each[:2]) for name, each in pauses.items() if each[2]]
        startup, *others = (_phase(name, "run", *each) for name, each in self.once_s().items())
        return [startup, *rows, *others]


def step_s(pairs: list[Pair]) -> tuple[float, float]:
    """Return each version's training time for the work of an old step."""
    whole = proof.total(pairs)
    return whole.plain_s / whole.plain_work, whole.seconds / whole.work


def _phase(name: str, per: Literal["step", "run"], before_s: float, after_s: float) -> PhaseChange:
    speedup = round(before_s / after_s, 3) if before_s and after_s else None
    return PhaseChange(name, per, round(1e3 * before_s, 3), round(1e3 * after_s, 3), speedup)
