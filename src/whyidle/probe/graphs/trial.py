"""Makes the job one trial: timed over a set stretch of steps, and then stopped."""

import random
import sys
from collections.abc import Mapping
from typing import Any, Dict, List, Optional, Tuple

from ..clock import now_ns
from ..digest import digest
from ..stop import stop_job
from ..stretch import Stretch
from ..watch import WARM_UP_STEPS

MOST_BATCHES = 64
MOST_LOSSES = 200000


class Trial:
    def __init__(self, loop: Any, terms: Dict[str, Any]) -> None:
        self.diagnoses: bool = terms["diagnose"]
        self.loader: Optional[Dict[str, Any]] = None
        self.draws = False  # Whether building a batch takes random numbers.
        self._loop = loop
        self._checks_data = terms["check_data"]
        self._stretch = Stretch(loop.watch, terms)
        self._batches: List[int] = []
        # The steps before it, the value, and how many steps that is the mean of.
        self._losses: List[Tuple[int, Any, int]] = []
        self._generators = 0

    def keep_batch(self, batch: Any) -> None:
        if self._checks_data and len(self._batches) < MOST_BATCHES:
            self._batches.append(digest(batch))

    def keep_loss(self, loss: Any, mean_of: int = 1) -> None:
        if loss is not None and len(self._losses) < MOST_LOSSES:
            self._losses.append((self._loop.watch.steps, loss, mean_of))

    def keep_loss_among(self, result: Any) -> None:
        self.keep_loss(_loss_among(result))

    def after_call(self) -> None:
        loop, stretch = self._loop, self._stretch
        if loop.training_calls == 1:
            self._generators = _state_of_generators()
        if stretch.is_due() and loop.training_calls >= WARM_UP_STEPS:
            loop.fixes.read_back()
            loop.runtime.drain()
            stretch.begin()
        elif stretch.begun and stretch.is_over():
            loop.runtime.drain()
            loop.watch.journal.write("drained", now_ns())
            loop.hooks.attempt("window", loop.window.close)
            self.end(stopped=True)
            stop_job(loop.watch.journal)

    def end(self, stopped: bool) -> None:
        loop, facts = self._loop, self._stretch.facts()
        if loop.runtime.settings()["device"] != "cpu":
            facts["device_ns"] = 0  # The steps' own times already hold the device's.
            facts["peak_bytes"] = loop.runtime.peak_bytes() or facts["peak_bytes"]
        draws = self.draws or _state_of_generators() != self._generators
        facts.update(loader=self.loader, batches=self._batches, draws=draws, losses=self._by_step())
        if stopped:
            loop.fixes.read_back()
        loop.watch.journal.write("trial", facts)

    def _by_step(self) -> List[Optional[str]]:
        """As text, since JSON has no NaN. Keras gives running means, which are undone here."""
        losses: List[Optional[str]] = [None] * self._loop.watch.steps
        ends = [first for first, _, _ in self._losses[1:]] + [len(losses)]
        total = 0.0
        for (first, value, mean_of), end in zip(self._losses, ends):
            try:
                mean = float(value)
            except RuntimeError:
                return []  # The job has given its buffer away.
            if end > first:
                runs_on = mean_of > end - first
                own = (mean * mean_of - total) / (end - first) if runs_on else mean
                losses[first:end], total = [repr(own)] * (end - first), mean * mean_of
        return losses


def _loss_among(result: Any, depth: int = 0) -> Any:
    """A lone number near the top of what a step returns; by its name, if there are names."""
    if hasattr(result, "dtype"):
        return result if "float" in str(result.dtype) and not len(result.shape) else None
    if isinstance(result, Mapping):
        result = [
            result[key]
            for key in sorted(result, key=lambda key: len(str(key)))
            if "loss" in str(key)
        ]
    if depth > 1 or not isinstance(result, (tuple, list)):
        return None
    nearest = sorted(result, key=lambda each: not hasattr(each, "dtype"))
    found = (_loss_among(each, depth + 1) for each in nearest)
    return next((each for each in found if each is not None), None)


def _state_of_generators() -> int:
    numpy_random = sys.modules.get("numpy.random")
    return digest((hash(random.getstate()), numpy_random.get_state() if numpy_random else None))
