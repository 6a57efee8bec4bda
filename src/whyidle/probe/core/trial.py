"""Makes the job one trial: timed over a set number of steps, and then stopped."""

import contextlib
import os
import random
import resource
import sys
from typing import Any, Dict, List, Optional, Tuple

from . import records
from .clock import now_ns
from .digest import digest
from .ranks import is_one_of_several
from .watch import WARM_UP_STEPS

FEWEST_STEPS = 2
NOTICE_STEPS = 2
MOST_BATCHES = 5000
MOST_LOSSES = 200000


class Trial:
    def __init__(self, loop: Any, terms: Dict[str, Any]) -> None:
        self.diagnoses: bool = terms["diagnose"]
        self.checks_data: bool = terms["check_data"]
        self.facts: Dict[str, Any] = {}  # An adapter adds what it knows, such as the loader.
        self._loop = loop
        self._terms = terms
        self._start_step: int = terms["warm_up_steps"]
        self._start_ns = self._start_samples = self._ended_at_step = self._generators = 0
        self._batches: List[int] = []
        # For each call: its steps, the losses that add up, and how many steps they are the mean of.
        self._losses: List[Tuple[int, List[Any], int]] = []
        self._parts: List[Any] = []
        self._mean_of = 0

    def keep_batch(self, batch: Any) -> None:
        if self.checks_data and len(self._batches) < MOST_BATCHES:
            self._batches.append(digest(batch))

    def keep_loss(self, loss: Any, running_mean_of: Optional[int] = None) -> None:
        """It is read only at the end, so that the host never waits for the device."""
        if loss is not None and len(self._losses) + len(self._parts) < MOST_LOSSES:
            self._parts = [*self._parts, loss] if running_mean_of is None else [loss]
            self._mean_of = running_mean_of or 0

    def after_call(self, steps: int) -> None:
        loop, watch = self._loop, self._loop.watch
        if loop.training_calls == 1:
            self._generators = _state_of_generators()
            del self._losses[:]
        self._losses.append((steps, self._parts, self._mean_of))
        self._parts = []
        if self._start_ns and self._is_over():
            loop.drain()
            loop.stop()
        elif (
            not self._start_ns
            and watch.steps >= self._start_step
            and loop.training_calls >= WARM_UP_STEPS
        ):
            loop.fixes.read_back()
            loop.drain()
            loop.runtime.begin_timed_steps()
            self._start_step, self._start_samples = watch.steps, watch.samples
            self._start_ns, self._has_peers = watch.step_start_ns, is_one_of_several()

    def _is_over(self) -> bool:
        watch, terms = self._loop.watch, self._terms
        steps, took_s = watch.steps - self._start_step, (now_ns() - self._start_ns) / 1e9
        enough = (
            steps >= terms["least_steps"]
            and watch.samples - self._start_samples >= terms["least_samples"]
            and took_s >= terms["least_s"]
        )
        if enough and not (terms["least_samples"] or terms["least_s"]):
            return True
        wanted = bool(enough or (took_s >= terms["most_s"] and steps >= FEWEST_STEPS))
        return self._ranks_agree(wanted) if self._has_peers else wanted

    def _ranks_agree(self, wanted: bool) -> bool:
        """Their clocks and counts differ, so the first that has had enough names the last step."""
        watch = self._loop.watch
        link = os.path.join(watch.journal.folder, "last-step")
        if wanted:
            with contextlib.suppress(FileExistsError):
                os.symlink(str(watch.steps + NOTICE_STEPS), link)
        try:
            return bool(watch.steps >= int(os.readlink(link)))
        except FileNotFoundError:
            return False

    def end(self, stopped: bool) -> None:
        loop = self._loop
        if self._ended_at_step == loop.watch.steps:
            return
        self._ended_at_step = loop.watch.steps
        facts = {
            "warm_up_steps": self._start_step,
            "stopped": stopped,
            "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "batches": self._batches,
            "losses": self._losses_by_step(),
            "draws": _state_of_generators() != self._generators,
            **self.facts,
            **loop.runtime.trial_facts(stopped),
        }
        if stopped:  # Otherwise the job has let go of its loader and its model by now.
            loop.fixes.read_back()
        loop.watch.journal.write(records.TrialFacts(facts))

    def _losses_by_step(self) -> List[Optional[str]]:
        """As text, since JSON has no NaN. Running means are undone."""
        losses: List[Optional[str]] = []
        total = 0.0
        for steps, parts, mean_of in [*self._losses, (1, self._parts, self._mean_of)]:
            try:
                mean = sum(map(float, parts))
            except RuntimeError:
                return []  # The job has given its buffer away.
            own = (mean * mean_of - total) / steps if mean_of > steps else mean
            losses += [repr(own) if parts else None] * steps
            total = mean * mean_of
        return losses[: self._loop.watch.steps]


def _state_of_generators() -> int:
    numpy_random = sys.modules.get("numpy.random")
    return digest((hash(random.getstate()), numpy_random.get_state() if numpy_random else None))
