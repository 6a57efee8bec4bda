"""The one unit in which both sides of a comparison count their work."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from whyidle.model.tuning import Unit

SAME_LENGTH = 0.02
SAME_SHAPE = 0.25


class Work(NamedTuple):
    """What some steps did. A figure is zero where it was not counted."""

    steps: float
    samples: float = 0
    tokens: float = 0
    positions: float = 0  # Tokens with their padding.

    def in_unit(self, unit: Unit) -> float:
        return {"steps": self.steps, "samples": self.samples, "tokens": self.tokens}[unit]

    @property
    def has_padding(self) -> bool:
        return self.tokens < 0.999 * self.positions


def total(parts: Iterable[Work]) -> Work:
    columns = zip(*parts, strict=True)
    return Work(*(sum(column) * all(column) for column in columns))


def common_unit(before: Work, after: Work) -> Unit:
    """Choose the unit in which to compare two runs.

    Each guesses which tokens are padding, so tokens count only if the shapes bear them out.
    Where the gains in tokens and in samples differ unexplained, this is the unit of the smaller.
    """
    if not (before.samples and after.samples):
        return "steps"
    if not (before.tokens and after.tokens):
        return "samples"
    samples = after.samples / before.samples
    length = math.log(after.tokens / before.tokens / samples)
    shape = math.log(after.positions / before.positions / samples)
    if abs(length) < SAME_LENGTH:
        return "tokens"
    by_one_rule = before.has_padding == after.has_padding
    if by_one_rule and abs(shape) > SAME_SHAPE > abs(length - shape):
        return "tokens"  # The samples themselves have another length.
    if not by_one_rule and abs(shape) < SAME_LENGTH:
        return "samples"
    return "tokens" if length < 0 else "samples"
