"""The losses and the batches' checksums of a stretch of training, which `tune` checks."""

import random
import sys
from typing import Any, Dict, List, Optional, Tuple

from . import records
from .digest import digest

MOST_BATCHES = 5000
MOST_LOSSES = 200000


class TrainingLog:
    def __init__(self) -> None:
        self.is_kept = False
        self._parts: List[Any] = []
        self._mean_of = 0
        self.clear()

    def clear(self) -> None:
        self._batches: List[int] = []
        # For each call: its steps, the losses that add up, and how many steps they are the mean of.
        self._losses: List[Tuple[int, List[Any], int]] = []
        self._sizes: List[Tuple[int, int, int]] = []
        self._generators = _state_of_generators()

    def keep_batch(self, batch: Any) -> None:
        if self.is_kept and len(self._batches) < MOST_BATCHES:
            self._batches.append(digest(batch))

    def keep_loss(self, loss: Any, running_mean_of: Optional[int] = None) -> None:
        """It is read only at the end, so that the host never waits for the device."""
        if self.is_kept and loss is not None and len(self._sizes) + len(self._parts) < MOST_LOSSES:
            self._parts = [*self._parts, loss] if running_mean_of is None else [loss]
            self._mean_of = running_mean_of or 0

    def end_call(self, steps: int, step: records.Step, is_first: bool) -> None:
        if is_first:  # What was inferred before an optimizer showed itself was part of this call.
            self._generators, self._losses, self._sizes = _state_of_generators(), [], []
        if self.is_kept and len(self._sizes) < MOST_LOSSES:
            self._losses.append((steps, self._parts, self._mean_of))
            self._sizes += [(step.samples, step.tokens, step.backward_passes)] * steps
        self._parts = []

    def facts(self) -> Dict[str, Any]:
        return {
            "batches": self._batches,
            "losses": self._losses_by_step(),
            "sizes": self._sizes,
            "draws": _state_of_generators() != self._generators,
        }

    def _losses_by_step(self) -> List[Optional[str]]:
        """As text, since JSON has no NaN. Running means are undone."""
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


def _state_of_generators() -> int:
    numpy_random = sys.modules.get("numpy.random")
    return digest((hash(random.getstate()), numpy_random.get_state() if numpy_random else None))
