"""Counts each call of the job's model as a step, until the job is seen to train."""

import contextlib
import os
import sys
from typing import Any, Tuple

from . import records
from .clock import now_ns
from .lines import with_inner_code
from .phases import Phases
from .process import is_standard
from .readings import Readings
from .steps import MODEL_CALL, Leader
from .transparent import PROBE_FOLDER
from .watch import Watch
from .window import Window

# Calls may come before training, as a first evaluation does. Until that is unlikely, whyidle only
# counts them: it does not end the job, or try fixes on it.
FEWEST_CALLS = 4
PATIENCE_NS = 20000000000
CALLS_BEFORE_A_WINDOW = 30  # A job with an optimizer may only evaluate, and end soon.
TRAINING_NAMES = {
    "backward",
    "fit",
    "learn",
    "train",
    "minimize",
    "apply_gradients",
    "value_and_grad",
}
# A smaller model takes the lead after this many calls of its own, and a tiny one after that many.
SMALLER_PATIENCE, TINY_PATIENCE, TINY_SHARE = 16, 200, 1 / 8


class Inference:
    def __init__(self, watch: Watch, readings: Readings, window: Window, phases: Phases) -> None:
        self.counts_calls_in_doubt = True  # A trial must not spend its blocks on them.
        self._watch, self._readings, self._window, self._phases = watch, readings, window, phases
        self._training_marker = os.path.join(watch.journal.folder, "trains")
        self.reset()

    def reset(self) -> None:
        self.is_possible = True
        self.is_on = False  # Whether the steps so far are such calls.
        self.is_settled = self.has_optimizer = self.generates = False
        self._leader = Leader()
        self._leader_size = self._calls = self._first_ns = 0
        self._may_train = False

    def note_optimizer(self) -> None:
        if not self.has_optimizer:
            self.has_optimizer = True
            self.announce_training()

    def announce_training(self) -> None:
        """Let the job's other processes know that one of them trains."""
        with contextlib.suppress(OSError):
            os.symlink("yes", self._training_marker)

    def may_end_job(self) -> bool:
        """Whether `--steps` may end the job here. Never in an actor that serves a trainer."""
        if not self.is_on:
            return True
        is_helper = not self.has_optimizer and os.path.islink(self._training_marker)
        return self.is_settled and not is_helper

    @property
    def is_in_doubt(self) -> bool:
        return self.is_on and not self.is_settled

    @property
    def awaits_training(self) -> bool:
        return self.is_in_doubt and self.has_optimizer and self._calls < CALLS_BEFORE_A_WINDOW

    def begin_call(self, key: int, size: int) -> bool:
        """Return whether this call is a step. Of several models, the largest makes the steps."""
        earlier, lead_size = self._leader.key, self._leader_size
        patience = SMALLER_PATIENCE if size >= TINY_SHARE * lead_size else TINY_PATIENCE
        if not self._leader.leads(key, patience if size <= lead_size else 0):
            return False
        if key != earlier:
            self._leader_size = size
            if self._calls > FEWEST_CALLS:
                self._phases.begin("model")
        if not self._calls:
            self._first_ns = now_ns()
            self._may_train = _names_training(self._watch.process.framework_folders)
        self._calls += 1
        if not self.is_settled:
            is_late = now_ns() > self._first_ns + PATIENCE_NS
            has_enough = self._calls >= min(FEWEST_CALLS, self._watch.steps.limit or FEWEST_CALLS)
            self.is_settled = has_enough and (
                is_late or not (self._may_train or self.has_optimizer)
            )
        return True

    def end_call(self) -> None:
        if self.is_settled or self.counts_calls_in_doubt:
            self.is_on = True
            self._readings.facts.update(inference=True, generates=self.generates)
            self._watch.steps.end_call(now_ns(), MODEL_CALL)
        else:
            self._watch.steps.forget()

    def end(self) -> bool:
        """Note that the job has begun to train. Return whether it had called a model before."""
        if not self.is_possible:
            return False
        watch, was_on = self._watch, self.is_on
        self.is_possible = self.is_on = self.generates = False
        if was_on:
            self._window.abandon()
            watch.steps.forget()
            watch.hooks.set_detail(True)
            watch.spans.records_collections = False
            self._readings.journal_anew()
            del self._readings.facts["inference"], self._readings.facts["generates"]
            self._window.begin_anew()
            watch.journal.write(records.TrainingBegan(now_ns()))
        return bool(self._calls)


def _names_training(framework_folders: Tuple[str, ...]) -> bool:
    """Whether any code that is running could go on to train, by the names that it uses."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not (is_standard(file) or file.startswith((PROBE_FOLDER, *framework_folders))):
            names = {name for code in with_inner_code(frame.f_code) for name in code.co_names}
            if names & TRAINING_NAMES or "train" in frame.f_code.co_name:
                return True
        frame = frame.f_back
    return False
