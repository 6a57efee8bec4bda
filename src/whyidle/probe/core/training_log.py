"""The losses and the batches' checksums of a stretch of training, which `tune` checks."""

import random
import sys
from typing import Any, Dict, List, Optional, Tuple

from . import records
from .digest import digest, digest_of_values
from .fingerprints import Fingerprints

MOST_BATCHES = 5000
MOST_LOSSES = 200000
MOST_OUTPUTS, OUTPUT_ROWS, OUTPUT_VALUES, KEY_VALUES = 400, 64, 8, 256


class TrainingLog:
    def __init__(self, prints: Fingerprints) -> None:
        self.is_kept = False
        self.prints = prints  # Where these are kept, they stand in for the checksums.
        self.facts: Dict[str, Any] = {}  # What else an adapter knows, such as the loader.
        self._parts: List[Any] = []
        self._mean_of = 0
        self.clear()

    def clear(self) -> None:
        self._batches: List[Optional[int]] = []
        self._outputs: List[Tuple[Any, Any]] = []
        # For each call: its steps, the losses that add up, and how many steps they are the mean of.
        self._losses: List[Tuple[int, List[Any], int]] = []
        self._sizes: List[Tuple[int, int, int]] = []
        self._generators = _state_of_generators()

    def keep_batch(self, batch: Any) -> None:
        if self.is_kept and not self.prints.is_kept and len(self._batches) < MOST_BATCHES:
            self._batches.append(digest_of_values(batch))

    def keep_loss(self, loss: Any, running_mean_of: Optional[int] = None) -> None:
        """Keep a loss as it is. It is read at the block's end, so the host never waits for it."""
        if self.is_kept and loss is not None and len(self._sizes) + len(self._parts) < MOST_LOSSES:
            self._parts = [*self._parts, loss] if running_mean_of is None else [loss]
            self._mean_of = running_mean_of or 0

    def keep_outputs(self, inputs: List[Any], outputs: List[Any], copy: Any) -> None:
        """Keep a few values of each output row, with a few of the input that it came from."""
        made = next(
            (each for each in outputs if "float" in str(each.dtype) and all(each.shape)), None
        )
        if (
            not self.is_kept
            or self.prints.is_kept
            or made is None
            or len(self._outputs) >= MOST_OUTPUTS
        ):
            return
        given = next((each for each in inputs if len(each) == len(made)), None)
        if given is not None:
            given = given[:OUTPUT_ROWS].reshape(min(len(made), OUTPUT_ROWS), -1)
            is_text = "int" in str(given.dtype) and "uint" not in str(given.dtype)
            given = given if is_text else given[:, :: given.shape[1] // KEY_VALUES | 1]
        rows = made[:OUTPUT_ROWS].reshape(min(len(made), OUTPUT_ROWS), -1)[:, :OUTPUT_VALUES]
        self._outputs.append((None if given is None else copy(given), copy(rows)))

    def _outputs_by_input(self) -> List[Tuple[int, List[str]]]:
        found: List[Tuple[int, List[str]]] = []
        for given, rows in self._outputs:
            keys = range(len(found), len(found) + len(rows))
            keys = keys if given is None else list(map(_key_of, given.tolist()))  # type: ignore[assignment]
            found += [(key, list(map(repr, row))) for key, row in zip(keys, rows.tolist())]
        return found

    def end_call(self, steps: int, step: records.Step, number: int, is_first: bool) -> None:
        if is_first:  # What was inferred before an optimizer showed itself was part of this call.
            self._generators, self._losses, self._sizes = _state_of_generators(), [], []
        if self.prints.is_kept:
            self.prints.end_call(number, step.samples, self._parts, _state_of_generators())
        elif self.is_kept and len(self._sizes) < MOST_LOSSES:
            self._losses.append((steps, self._parts, self._mean_of))
            self._sizes += [(step.samples, step.tokens, step.backward_passes)] * steps
        self._parts = []

    def read(self) -> Dict[str, Any]:
        return {
            "batches": self._batches,
            "losses": self._losses_by_step(),
            "outputs": self._outputs_by_input(),
            "sizes": self._sizes,
            "draws": _state_of_generators() != self._generators,
            **self.facts,
        }

    def _losses_by_step(self) -> List[Optional[str]]:
        """Return each step's own loss, as text, since JSON has no NaN."""
        losses: List[Optional[str]] = []
        total = 0.0
        for steps, parts, mean_of in self._losses:
            try:
                mean = sum(map(float, parts))
            except RuntimeError:
                return []  # The job has given its buffer away.
            is_continued = mean_of > steps
            own = (mean * mean_of - total) / steps if is_continued and losses else mean
            losses += [repr(own) if parts else None] * steps
            total = mean * mean_of
        return losses


def _key_of(row: List[Any]) -> int:
    """Hash a row of tokens so that more or less padding gives the same key."""
    while len(row) > 1 and row[-1] == row[-2]:
        row.pop()
    return hash(tuple(row))


def _state_of_generators() -> int:
    numpy_random = sys.modules.get("numpy.random")
    # The last of Python's state is None, whose hash differs between processes before 3.12.
    return digest((hash(random.getstate()[1]), numpy_random.get_state() if numpy_random else None))
