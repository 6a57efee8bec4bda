"""Decides from pairs of blocks whether a gain is real, however many fixes are tried."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from whyidle.model.trial import Totals
from whyidle.model.tuning import Outcome

# The chance that a whole tuning calls any useless fix faster. See `_is_clear` for an assumption.
FALSE_WIN_CHANCE = 0.01
INTERVAL_TAIL = 0.005
LEAST_GAIN = 1.03
# The interval also allows for what pairs cannot show, such as the probe's own cost.
UNSEEN_ERROR, UNSEEN_SHARE_OF_GAIN = 0.015, 0.03
NARROW = 1.07
# Each is a weight, a stake and a steepness: bold for a large gain, careful for a small one.
BETS = ((0.4, 0.98, 10), (0.15, 0.85, 40), (0.15, 0.65, 20), (0.15, 0.45, 20), (0.15, 0.25, 20))
FEWEST_PAIRS = 4
# With a gap this wide between all blocks with a fix and all without, few pairs are a proof.
CLEAR_GAIN = 1.4

# Whether both arms ran in one process, in two that took turns, or in new starts for each pair.
Design = Literal["switched", "turns", "starts"]
# Two processes of one program differ by up to this, however long they take turns.
BETWEEN_PROCESSES = 0.04
LONGEST_FAULT_NS = 10_000
TURNS_IN_A_ROUND = 4
# Two processes are not exchangeable, as that test needs. They get a t-test after these rounds.
LOOKS = (3, 4, 6, 9, 13, 18, 24)
ROUNDS_BEYOND_LUCK = 13
# They go on for as long as a gain of this size is still plausible.
GAIN_NOT_TO_MISS = 1.15
# A few rounds can agree closely by luck.
LEAST_DEVIATIONS: dict[Design, float] = {"switched": 0, "turns": 0.01, "starts": 0.03}


class Pair(NamedTuple):
    """Two blocks that ran one after the other, in random order."""

    plain_work: float
    plain_s: float
    work: float
    seconds: float

    @property
    def log_ratio(self) -> float:
        return math.log(self.work / self.seconds * self.plain_s / self.plain_work)


@dataclass(frozen=True)
class Gain:
    speedup: float = 1
    half_width: float = 0  # Of its interval, as a logarithm.

    def times(self, other: "Gain") -> "Gain":
        return Gain(self.speedup * other.speedup, math.hypot(self.half_width, other.half_width))

    @property
    def low(self) -> float:
        return self.speedup / math.exp(min(self.half_width, 10))

    @property
    def high(self) -> float:
        return self.speedup * math.exp(min(self.half_width, 10))

    @property
    def interval(self) -> tuple[float, float]:
        return round(self.low, 3), round(self.high, 3)


def chance_for(number: int) -> float:
    """Return the chance of a false win that a tuning's nth proof may take. All sum to the whole."""
    return FALSE_WIN_CHANCE * 4 / ((number + 3) * (number + 4))


def total(pairs: Sequence[Pair]) -> Pair:
    return Pair(*map(sum, zip(*pairs, strict=True)))


def in_rounds(pairs: Sequence[Pair], size: int) -> list[Pair]:
    """Add up each so many neighbours, since a single turn is too short for a job's pauses."""
    return [total(pairs[at : at + size]) for at in range(0, len(pairs) - size + 1, size)]


def speedup_of(pairs: Sequence[Pair]) -> float:
    """Return the speed-up of the pairs' totals, in which a rare slow step has its true weight."""
    return math.exp(total(pairs).log_ratio)


def _error(pairs: Sequence[Pair], least_deviation: float) -> float:
    """Return the standard error of the speed-up's logarithm, by the delta method."""
    columns = np.array(pairs, float)
    effects = columns / columns.mean(axis=0) @ np.array([-1, 1, 1, -1])
    return max(float(effects.std(ddof=1)), least_deviation) / math.sqrt(len(pairs))


def gain_of(
    pairs: Sequence[Pair], design: Design = "switched", tail: float = INTERVAL_TAIL, luck: float = 0
) -> Gain:
    """Return Student's interval for two or more pairs, widened by a `chance_gap` of `luck`."""
    speedup, error = speedup_of(pairs), _error(pairs, LEAST_DEVIATIONS[design])
    unseen = UNSEEN_ERROR + UNSEEN_SHARE_OF_GAIN * abs(math.log(speedup))
    unseen = math.hypot(unseen, BETWEEN_PROCESSES * (design == "turns"), luck)
    return Gain(speedup, math.hypot(student_quantile(tail, len(pairs) - 1) * error, unseen))


def chance_gap(*jobs: Sequence[tuple[float, Totals]]) -> float:
    """Return the logarithm of the gain that two processes' luck would explain, from their turns.

    One may wait less for a core, or have a heap that malloc trims and faults in less often.
    """
    working = []
    for turns in jobs:
        totals = Totals().plus(*(each for _, each in turns))
        running_ns = max(1e9 * sum(took_s for took_s, _ in turns) - totals.runnable_ns, 1)
        faults_ns = min(totals.system_ns, LONGEST_FAULT_NS * totals.page_faults)
        working.append(
            max(running_ns - faults_ns, 0.1 * running_ns) / (running_ns + totals.runnable_ns)
        )
    return math.log(working[1] / working[0])


def evidence(pairs: Sequence[Pair]) -> float:
    """Return what bets on the fix in each pair would have multiplied a stake by.

    For a useless fix the random order makes each bet fair, whatever else loads the machine. So by
    Ville's inequality this ever reaches 1 / p with a chance of at most p.
    """
    ratios = np.array([pair.log_ratio for pair in pairs])
    return sum(
        weight * float(np.prod(1 + stake * np.tanh(steepness * ratios)))
        for weight, stake, steepness in BETS
    )


def _is_clear(pairs: Sequence[Pair], chance: float) -> bool:
    """Whether the slowest block with a fix is far ahead of the fastest one without it.

    This takes every order of the blocks' paces to be as likely, which fails only for a job whose
    pace swings that widely in step with the blocks.
    """
    slowest = min(each.work / each.seconds for each in pairs)
    fastest = max(each.plain_work / each.plain_s for each in pairs)
    is_rare = math.comb(2 * len(pairs), len(pairs)) * chance >= 1
    return is_rare and slowest >= CLEAR_GAIN * fastest


def decide_switched(
    steady: Sequence[Pair],
    pairs: Sequence[Pair],
    chance: float,
    is_guess: bool = False,
    screening: Sequence[Pair] = (),
) -> Outcome | None:
    """Decide a trial, or return None. `pairs` are the `steady` ones with the pauses added."""
    if len(pairs) < FEWEST_PAIRS:
        return None
    gain = gain_of(pairs)
    # The chance is halved, because the unit is one of two and is chosen afterwards.
    is_proven = evidence(steady) >= 2 / chance or _is_clear([*screening, *steady], chance)
    if gain.low > 1 and gain.speedup >= LEAST_GAIN and is_proven:
        return "faster"
    errors, wanted = (1.3, 1.05) if is_guess else (2.5, LEAST_GAIN)
    is_hopeless = gain.speedup * math.exp(errors * _error(pairs, 0.02)) < wanted
    return loss_or_tie(gain) if is_hopeless else None


def loss_or_tie(gain: Gain) -> Outcome:
    return "slower" if gain.high < 1 else "no-difference"


def decide_apart(
    pairs: Sequence[Pair],
    design: Design,
    chance: float,
    best_plain_per_s: float,
    last_chance: bool = False,
    luck: float = 0,
) -> Outcome | None:
    """Decide a trial from rounds of separate jobs, or return None to ask for another."""
    rounds = len(pairs)
    if rounds < 2:
        return "no-difference" if last_chance else None
    gain = gain_of(pairs, design, luck=luck)
    # A neighbour that comes and goes can slow one arm alike in several rounds, which Student's
    # interval takes for precision. It only ever slows, so the plain job's best is its true pace.
    per_s = statistics.median(pair.work / pair.seconds for pair in pairs)
    is_clear = per_s > LEAST_GAIN * best_plain_per_s or rounds >= ROUNDS_BEYOND_LUCK
    is_clear |= design == "turns"  # Those are too short for a neighbour to meet only one arm.
    is_proven = rounds in LOOKS and gain_of(pairs, design, chance / len(LOOKS), luck).low > 1
    if is_proven and is_clear and gain.speedup >= LEAST_GAIN:
        return "faster"
    # Giving up early can only lose a win, never make a false one.
    mean, error = math.log(gain.speedup), _error(pairs, 0)
    may_be_large = mean + 1.5 * error >= math.log(GAIN_NOT_TO_MISS)
    # About half of what the last look would need to see.
    least = max(math.log(LEAST_GAIN), 1.5 * error * math.sqrt(rounds / LOOKS[-1]))
    is_hopeless = mean < least and (not may_be_large or rounds >= ROUNDS_BEYOND_LUCK)
    is_hopeless |= design == "turns" and mean + 2.5 * error < BETWEEN_PROCESSES
    return loss_or_tie(gain) if is_hopeless or last_chance or rounds >= LOOKS[-1] else None


@functools.cache
def student_quantile(tail: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with this chance."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_share(angle, freedom) < 1 - 2 * tail else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _central_share(angle: float, freedom: int) -> float:
    """Return the central share of Student's t, by Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
