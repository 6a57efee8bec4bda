"""Until a job trains, each call of its model is a step."""

import contextlib
import os
import sys
from typing import Any, Optional

from . import records
from .clock import now_ns
from .lines import is_standard, with_inner_code
from .transparent import PROBE_FOLDER
from .watch import MODEL_CALL

# Calls may come before training, as a first evaluation does. Until that is unlikely, whyidle only
# counts them: it does not end the job, or try fixes on it.
FEWEST_CALLS = 4
PATIENCE_NS = 20000000000
TRAINING_NAMES = {
    "backward",
    "fit",
    "learn",
    "train",
    "minimize",
    "apply_gradients",
    "value_and_grad",
}
# A model of this share of the leading one's size takes over after that many calls of its own.
TAKEOVERS = ((1 / 8, 16), (0, 200))


class Inference:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.is_possible = True
        self.is_on = False  # Whether the steps so far are such calls.
        self.is_settled = False
        self.has_optimizer = False
        self.generates = False
        self._lead: Optional[int] = None
        self._lead_size = self._calls = self._others_calls = self._first_ns = 0
        self._may_train = False
        self._training_marker = os.path.join(loop.watch.journal.folder, "trains")

    def note_optimizer(self) -> None:
        if not self.has_optimizer:
            self.has_optimizer = True
            self.announce_training()

    def announce_training(self) -> None:
        """To the job's other processes."""
        with contextlib.suppress(OSError):
            os.symlink("yes", self._training_marker)

    def may_end_job(self) -> bool:
        """A process that calls a model for one that trains, as an actor does, has no say."""
        if not self.is_on:
            return True
        is_helper = not self.has_optimizer and os.path.islink(self._training_marker)
        return self.is_settled and not is_helper

    @property
    def is_in_doubt(self) -> bool:
        return self.is_on and not self.is_settled

    @property
    def awaits_training(self) -> bool:
        return self.is_in_doubt and self.has_optimizer

    def leads(self, key: int, size: int) -> bool:
        """Whether this call is a step. A job may call several models, or the parts of one."""
        if key != self._lead:
            self._others_calls += 1
            rested = any(
                size >= share * self._lead_size and self._others_calls > calls
                for share, calls in TAKEOVERS
            )
            if self._lead is not None and size <= self._lead_size and not rested:
                return False
            if self._lead is not None and self._calls > FEWEST_CALLS:
                self._loop.begin_phase("model")
            self._lead, self._lead_size = key, size
        self._others_calls = 0
        self._begin_call()
        return True

    def _begin_call(self) -> None:
        loop = self._loop
        if not self._calls:
            self._first_ns, self._may_train = now_ns(), _names_training(loop.watch)
        self._calls += 1
        if not self.is_settled:
            is_late = now_ns() > self._first_ns + PATIENCE_NS
            has_enough = self._calls >= min(FEWEST_CALLS, loop.step_limit or FEWEST_CALLS)
            self.is_settled = has_enough and (
                is_late or not (self._may_train or self.has_optimizer)
            )

    def end_call(self) -> None:
        loop = self._loop
        if not (self.is_settled or loop.trial is loop.online_trial is None):
            loop.watch.forget_steps()
            return
        self.is_on = True
        if not loop.end_fast_step():
            loop.facts["inference"], loop.facts["generates"] = True, self.generates
            loop.end_call(now_ns(), MODEL_CALL)

    def end(self) -> bool:
        """The job has begun to train. Says whether any calls had been counted."""
        if not self.is_possible:
            return False
        loop, was_on = self._loop, self.is_on
        self.is_possible = self.is_on = False
        if was_on:
            loop.leave_fast_path()
            loop.window.abandon()
            loop.watch.forget_steps()
            loop.training_calls, loop.settings, loop.next_reading_ns = 0, {}, 0
            del loop.facts["inference"], loop.facts["generates"]
            loop.window.begin_anew()
            loop.watch.journal.write(records.TrainingBegan(now_ns()))
        return bool(self._calls)


def _names_training(watch: Any) -> bool:
    """Whether any code that is running could go on to train, by the names that it uses."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not (is_standard(file) or file.startswith((PROBE_FOLDER, *watch.framework_folders))):
            names = {name for code in with_inner_code(frame.f_code) for name in code.co_names}
            if names & TRAINING_NAMES or "train" in frame.f_code.co_name:
                return True
        frame = frame.f_back
    return False
