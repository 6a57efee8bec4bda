"""Decides from paired runs whether a gain is real, allowing for everything that was tried."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from whyidle.model.tuning import Outcome

# The chance that a whole tuning calls any useless fix faster.
FALSE_WIN_CHANCE = 0.025
# A win may be declared after these numbers of rounds, and each look takes its share of the chance.
LOOKS = (3, 4, 6, 9, 13, 18, 24)
ROUNDS_BEYOND_LUCK = 9
LEAST_GAIN = 1.03
# A trial goes on for as long as a gain of this size is still plausible.
GAIN_NOT_TO_MISS = 1.15
# A few runs can agree closely by luck.
LEAST_DEVIATION = 0.01
# Three rounds can prove a gain and still say little of its size. Wider than this, go on to four.
WIDEST_FIRST_INTERVAL = 1.35


@dataclass(frozen=True)
class Gain:
    speedup: float = 1
    low: float = 1
    high: float = 1

    def times(self, other: "Gain") -> "Gain":
        return Gain(self.speedup * other.speedup, self.low * other.low, self.high * other.high)

    @property
    def interval(self) -> tuple[float, float]:
        return round(self.low, 3), round(self.high, 3)


def gain_of(ratios: Sequence[float], things_tried: int) -> Gain:
    """Student's interval on the logarithms of two or more ratios."""
    logs = [math.log(ratio) for ratio in ratios]
    error = max(statistics.stdev(logs), LEAST_DEVIATION) / math.sqrt(len(logs))
    half = student_quantile(FALSE_WIN_CHANCE / len(LOOKS) / things_tried, len(logs) - 1) * error
    mean = statistics.fmean(logs)
    return Gain(math.exp(mean), math.exp(mean - min(half, 10)), math.exp(mean + min(half, 10)))


def beats_the_best(rates: Sequence[float], plain_rates: Sequence[float]) -> bool:
    """A neighbour that comes and goes can slow one arm alike in several rounds, which Student's
    interval takes for precision. It only ever slows, so the plain job's best run is its true pace.
    """
    return bool(rates) and statistics.median(rates) > LEAST_GAIN * max(plain_rates)


def decide(
    ratios: Sequence[float], things_tried: int, last_chance: bool = False, is_clear: bool = True
) -> Outcome | None:
    """None if another round is worth its time. `is_clear` is what `beats_the_best` says."""
    rounds = len(ratios)
    if rounds < 2:
        return "no-difference" if last_chance else None
    gain = gain_of(ratios, things_tried)
    is_clear = is_clear or rounds >= ROUNDS_BEYOND_LUCK
    if rounds in LOOKS and is_clear and gain.low > 1 and gain.speedup >= LEAST_GAIN:
        narrow = rounds > LOOKS[0] or gain.high / gain.speedup <= WIDEST_FIRST_INTERVAL
        return "faster" if narrow or last_chance else None
    # Giving up early can only lose a win, never make a false one.
    logs = [math.log(ratio) for ratio in ratios]
    mean, deviation = statistics.fmean(logs), statistics.stdev(logs)
    may_be_large = mean + 1.5 * deviation / math.sqrt(rounds) >= math.log(GAIN_NOT_TO_MISS)
    # About half of what the last look would need to see.
    least = max(math.log(LEAST_GAIN), 1.5 * deviation / math.sqrt(LOOKS[-1]))
    hopeless = mean < least and (not may_be_large or rounds >= ROUNDS_BEYOND_LUCK)
    if hopeless or last_chance or rounds >= LOOKS[-1]:
        return "slower" if gain.high < 1 else "no-difference"
    return None


def student_quantile(tail: float, freedom: int) -> float:
    """The value that Student's t exceeds with this chance."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_share(angle, freedom) < 1 - 2 * tail else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _central_share(angle: float, freedom: int) -> float:
    """The finite series of Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
