"""Marks where a run becomes unlike what came before, so that the rest is looked at afresh."""

from typing import List

from . import records
from .clock import now_ns
from .readings import Readings
from .steps import WARM_UP_STEPS
from .watch import Watch
from .window import Window

DETAILED_FIRST_CALLS = 64
STEPS_OF_NEW_SIZE = 4


class Phases:
    def __init__(self, watch: Watch, readings: Readings, window: Window) -> None:
        self.are_marked = True  # Not so under `tune`, which changes the job itself and knows when.
        self._watch, self._readings, self._window = watch, readings, window
        self.reset()

    def reset(self) -> None:
        self._young_until_call = DETAILED_FIRST_CALLS
        self._batch_sizes: List[float] = []  # The usual one, and then those of the latest steps.

    @property
    def is_young(self) -> bool:
        """Whether the run or its phase has only just begun."""
        return self._watch.steps.calls < self._young_until_call

    def begin(self, what: str) -> None:
        """Begin a phase with the step in progress, because the model or the like has changed."""
        steps = self._watch.steps
        if self.are_marked and steps.calls > 2 * WARM_UP_STEPS:
            self._watch.journal.write(records.Change(steps.start_ns, what))
            if self._window.was_opened:
                self._window.abandon()
            self._look_afresh()
            self._batch_sizes = []
            self._young_until_call = steps.calls + DETAILED_FIRST_CALLS // 2
            steps.make_due()

    def begin_diagnosis(self) -> None:
        """Tell the journal's reader to forget the steps so far, since fixes changed the job."""
        self._watch.journal.write(records.NewDiagnosis(now_ns()))
        self._look_afresh()

    def _look_afresh(self) -> None:
        self._window.begin_anew()
        self._watch.runtime.describe_anew()
        self._readings.journal_anew()

    def follow_batch_size(self, step: records.Step) -> None:
        if step.samples <= 0:
            return
        sizes = self._batch_sizes
        sizes.append(self._watch.steps.batch_size)
        del sizes[1:-STEPS_OF_NEW_SIZE]
        if len(sizes) > STEPS_OF_NEW_SIZE and sizes[0] not in sizes[1:] and len(set(sizes)) == 2:
            is_new = not 0.8 < sizes[-1] / sizes[0] < 1.25
            del sizes[:-1]
            if is_new:
                self.begin("batch size")
