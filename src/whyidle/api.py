"""Composes the stages: collect or read, account, judge."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from whyidle.checkup.report import judge_environment
from whyidle.collect import attach as attaching
from whyidle.collect.environment import inspect_environment
from whyidle.collect.launcher import prepare_probe, run_job, run_unwatched
from whyidle.collect.progress import Progress
from whyidle.collect.sensors import Sensors
from whyidle.diagnose.detail import detail_of
from whyidle.diagnose.examine import examine
from whyidle.diagnose.verdict import conclude, diagnose
from whyidle.jobs import explain, read_jobs
from whyidle.model.checkup import Checkup
from whyidle.model.detail import Detail
from whyidle.model.plan import Plan, Setup
from whyidle.model.recording import Attached, Job, Process, Recording
from whyidle.model.report import Report
from whyidle.model.stacks import Stacks
from whyidle.model.tuning import Comparison
from whyidle.readers import live, pyspy
from whyidle.tune import compare as comparing

if TYPE_CHECKING:
    from whyidle.tune.online.session import OnlineSession

__all__ = ["attach", "check", "compare", "diagnose", "diagnose_in_detail", "explain", "record"]

# A job that has trained this long, and past its window, is told its verdict so far.
EARLY_VERDICT_S = 10.0
FIRST_PROGRESS_S = 5.0


def diagnose_in_detail(recording: Recording) -> tuple[Report, Callable[[], Detail | None]]:
    examined = examine(recording)
    report = conclude([examined])
    return report, functools.cache(lambda: detail_of(recording, examined, report))


def compare(before: Path, after: Path, say: Callable[[str], None] = lambda _: None) -> Comparison:
    sides, notes = [], []
    for path in (before, after):
        first, *others = read_jobs([path], say)
        sides.append([file.examined for file in first])
        notes += [
            f"{path} holds {len(others) + 1} jobs. This is the one of {first[0].path.name}."
        ] * bool(others)
    result = comparing.compare(*sides)
    result.notes += notes
    return result


def check(python: str | None, say: Callable[[str], None]) -> Checkup:
    return judge_environment(inspect_environment(python, say))


def attach(pid: int, seconds: float, on_tick: Callable[[float, Sensors], None]) -> Recording:
    stacks = Stacks()
    with tempfile.TemporaryDirectory(prefix="whyidle-") as folder:
        file = Path(folder, "stacks.json")
        seen = attaching.attach(pid, seconds, file, on_tick)
        found = (
            []
            if seen.obstacle
            else pyspy.read(file.read_bytes(), seen.folder, seen.sampled_ns, stacks)
        )
    notes = ["The job ended while it was being sampled."] * seen.ended
    if not found:
        notes.append(f"There are no stacks: {seen.obstacle or 'py-spy found no Python there.'}")
        nothing = np.array([], dtype=np.int64)
        found = [Attached(pid, *seen.sampled_ns, nothing, nothing)]
    processes = [Process(rank, attached=each) for rank, each in enumerate(found)]
    return Recording(stacks, processes, seen.job, notes)


def record(
    command: Sequence[str],
    step_limit: int | None,
    light: bool,
    setup: Setup | None,
    say: Callable[[str], None],
    show_early: Callable[[Report], None],
    on_exit: Callable[[int], None],
    online: "OnlineSession | None" = None,
) -> Recording:
    command = setup.fill(command) if setup else command
    plan = Plan(setup.fixes, setup.loader) if setup and setup.fixes else None
    plan = Plan({}, online=online.allowed) if online else plan
    with contextlib.ExitStack() as cleanup:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="whyidle-", ignore_cleanup_errors=True)
            folder = Path(cleanup.enter_context(temporary))
            environment = prepare_probe(folder, step_limit, light, plan)
        except OSError:
            cleanup.close()
            say("no temporary folder can be written, so the job runs unwatched; set TMPDIR")
            run_unwatched(command)
        commentary = _Commentary(folder, say, None if online else show_early)

        def on_progress(progress: Progress, job_so_far: Callable[[], Job]) -> None:
            if online:
                online.follow(folder, job_so_far)
            commentary(progress, job_so_far)

        job = run_job(command, folder, environment, bool(step_limit), on_progress)
        on_exit(job.exit_code or 0)
        return online.end(folder, job) if online else live.read(folder, job)


class _Commentary:
    """A few lines, at growing intervals: the terminal belongs to the job."""

    def __init__(
        self, folder: Path, say: Callable[[str], None], show_early: Callable[[Report], None] | None
    ) -> None:
        self._folder = folder
        self._say = say
        self._show_early = show_early
        self._started_s = time.monotonic()
        self._first_step_s: float | None = None
        self._next_line_s = FIRST_PROGRESS_S
        self._judged = False
        self._told: set[str] = set()

    def __call__(self, progress: Progress, job_so_far: Callable[[], Job]) -> None:
        elapsed_s = time.monotonic() - self._started_s
        for fix in progress.switched_off.keys() - self._told:
            self._told.add(fix)
            self._say(f"{fix} {progress.switched_off[fix]}; the job goes on")
        if progress.steps and self._first_step_s is None:
            self._first_step_s = elapsed_s
            self._next_line_s = elapsed_s + FIRST_PROGRESS_S
            self._say(f"training began after {elapsed_s:.1f} s")
        elif elapsed_s >= self._next_line_s:
            self._next_line_s = 3 * elapsed_s
            seen = f"{progress.steps:,} steps" if progress.steps else "no training step yet"
            self._say(f"{seen} after {elapsed_s:.0f} s")
        if self._judged or not self._show_early or self._first_step_s is None or progress.stopped:
            return
        if progress.can_be_diagnosed and elapsed_s - self._first_step_s >= EARLY_VERDICT_S:
            self._judged = True
            try:
                self._show_early(diagnose(live.read(self._folder, job_so_far())))
            except Exception as error:  # Whatever is wrong with us, the job must go on.
                self._say(f"no early verdict: {error!r}")
