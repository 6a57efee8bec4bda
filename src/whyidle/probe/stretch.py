"""The timed part of a trial, whatever the framework."""

import contextlib
import os
import resource
from typing import Any, Dict

from .clock import now_ns
from .ranks import is_one_of_several
from .watch import Watch

FEWEST_STEPS = 2
NOTICE_STEPS = 2


class Stretch:
    def __init__(self, watch: Watch, terms: Dict[str, Any]) -> None:
        self.begun = False
        self.start_ns = 0
        self._watch = watch
        self._terms = terms
        self._start_step: int = terms["warm_up_steps"]
        self._start_samples = 0
        self._has_peers = False

    def is_due(self) -> bool:
        return not self.begun and self._watch.steps >= self._start_step

    def begin(self) -> None:
        watch = self._watch
        self.begun, self._start_step, self._start_samples = True, watch.steps, watch.samples
        self._has_peers = is_one_of_several()
        watch.step_start_ns = self.start_ns = now_ns()

    def is_over(self) -> bool:
        watch, terms = self._watch, self._terms
        steps, took_s = watch.steps - self._start_step, (now_ns() - self.start_ns) / 1e9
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
        link = os.path.join(self._watch.journal.folder, "last-step")
        if wanted:
            with contextlib.suppress(FileExistsError):
                os.symlink(str(self._watch.steps + NOTICE_STEPS), link)
        try:
            return self._watch.steps >= int(os.readlink(link))
        except FileNotFoundError:
            return False

    def facts(self) -> Dict[str, Any]:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {"warm_up_steps": self._start_step, "peak_bytes": peak_bytes}
