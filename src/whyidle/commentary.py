"""What `run` says while the job goes on."""

import time
from collections.abc import Callable
from pathlib import Path, PurePath

from whyidle.account.hangs import LEAST_STILL_S
from whyidle.collect.progress import Progress
from whyidle.collect.unwatched import why_unwatched
from whyidle.diagnose.verdict import diagnose
from whyidle.model.recording import Job
from whyidle.model.report import Report
from whyidle.readers import live

# A job that has trained this long, and past its window, is told its verdict so far.
EARLY_VERDICT_S = 10.0
FIRST_PROGRESS_S = 5.0
LAST_SEARCH_S = 600.0
LATER_LOOK = 1.35  # Each look for a hang reads the whole run.


class Commentary:
    """A few lines, at growing intervals: the terminal belongs to the job."""

    def __init__(
        self,
        folder: Path,
        say: Callable[[str], None],
        show: Callable[[Report], None],
        gives_verdict: bool,
    ) -> None:
        self._folder = folder
        self._say = say
        self._show = show
        self._owes_verdict = gives_verdict
        self._started_s = time.monotonic()
        self._first_step_s: float | None = None
        self._next_line_s = FIRST_PROGRESS_S
        self._told: set[str] = set()
        self._has_warned = self._hangs = False
        self._active_s = self._looked_s = self._next_look_s = 0.0

    def __call__(self, progress: Progress, job_so_far: Callable[[], Job]) -> None:
        elapsed_s = time.monotonic() - self._started_s
        self._tell_progress(progress, elapsed_s)
        if progress.stopped:
            return
        try:
            self._look_for_hang(progress, job_so_far)
            training_s = elapsed_s - (self._first_step_s or elapsed_s)
            is_due = progress.can_be_diagnosed and training_s >= EARLY_VERDICT_S
            if self._owes_verdict and is_due and progress.active_s > self._looked_s:
                self._owes_verdict = False
                report = diagnose(live.read(self._folder, job_so_far()))
                self._say(
                    f"the verdict so far is {report.verdict}. {report.summary}{_gist(report)}"
                )
        except Exception as error:  # Whatever is wrong with us, the job must go on.
            self._say(f"no verdict while the job runs: {error!r}")
        self._looked_s = progress.active_s

    def _tell_progress(self, progress: Progress, elapsed_s: float) -> None:
        for fix in progress.switched_off.keys() - self._told:
            self._told.add(fix)
            self._say(f"{fix} {progress.switched_off[fix]}; the job goes on")
        is_unseen = not (progress.steps or self._has_warned) and elapsed_s < LAST_SEARCH_S
        if is_unseen and (reason := why_unwatched(progress.pid, self._folder)):
            self._has_warned = True
            self._say(reason)
        if progress.steps and self._first_step_s is None:
            self._first_step_s = elapsed_s
            self._next_line_s = elapsed_s + FIRST_PROGRESS_S
            began = "training began" if progress.is_training else "the model was first called"
            self._say(f"{began} after {elapsed_s:.1f} s")
        elif elapsed_s >= self._next_line_s:
            self._next_line_s = 3 * elapsed_s
            seen = f"{progress.steps:,} steps" if progress.steps else "no training step yet"
            self._say(f"{seen} after {elapsed_s:.0f} s")

    def _look_for_hang(self, progress: Progress, job_so_far: Callable[[], Job]) -> None:
        if progress.active_s != self._active_s:
            if self._hangs:
                self._say("the job is moving again, so that was a long wait and no hang")
            self._hangs, self._active_s, self._next_look_s = (
                False,
                progress.active_s,
                LEAST_STILL_S + 2,
            )
        silent_s = time.monotonic() - self._active_s
        if self._hangs or silent_s < self._next_look_s:
            return
        self._next_look_s = LATER_LOOK * silent_s
        report = diagnose(live.read(self._folder, job_so_far()))
        if report.verdict == "hang":
            self._hangs = True
            self._say("the job seems to hang; whyidle leaves it running")
            self._show(report)


def _gist(report: Report) -> str:
    first = report.findings[:1]
    lines = [
        f" The line is {PurePath(n.file).name}:{n.line}." for each in first for n in each.where[:1]
    ]
    return "".join(lines + [f" {text}" for each in first for text in each.advice[:1]])
