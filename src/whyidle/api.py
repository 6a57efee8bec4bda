"""Composes the stages: collect or read, account, judge."""

import contextlib
import functools
import tempfile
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
from whyidle.commentary import Commentary
from whyidle.compare import saved
from whyidle.diagnose.detail import detail_of
from whyidle.diagnose.examine import examine
from whyidle.diagnose.verdict import conclude, diagnose
from whyidle.fixes.setup import plan_of
from whyidle.jobs import explain, read_jobs
from whyidle.model.checkup import Checkup
from whyidle.model.comparison import Comparison
from whyidle.model.detail import Detail
from whyidle.model.plan import Setup
from whyidle.model.recording import Attached, Job, Process, Recording
from whyidle.model.report import Report
from whyidle.model.stacks import Stacks
from whyidle.readers import live, pyspy

if TYPE_CHECKING:
    from whyidle.tune.online.session import OnlineSession

__all__ = ["attach", "check", "compare", "diagnose", "diagnose_in_detail", "explain", "record"]


def diagnose_in_detail(recording: Recording) -> tuple[Report, Callable[[], Detail | None]]:
    examined = examine(recording)
    report = conclude([examined])
    return report, functools.cache(lambda: detail_of(recording, examined, report))


def compare(before: Path, after: Path, say: Callable[[str], None] = lambda _: None) -> Comparison:
    sides, notes = [], []
    for path in (before, after):
        jobs = read_jobs([path], say)
        # A folder's saved runs of one command are repeats, but its traces may be of any job.
        commands = [each[0].examined.job and each[0].examined.job.command for each in jobs]
        pairs = zip(jobs, commands, strict=True)
        alike = [job for job, n in pairs if job is jobs[0] or (n and n == commands[0])]
        sides.append([saved.SavedRun([n.examined for n in job], job[0].stacks) for job in alike])
        if others := len(jobs) - len(alike):
            notes.append(
                f"{path} holds {others} other jobs. This is the one of {jobs[0][0].path.name}."
            )
    names = [path.name[:40] for path in (before, after)]
    result = saved.compare(
        sides, (names[0], names[1]) if len({*names, ""}) == 3 else ("before", "after")
    )
    result.notes += notes
    return result


def check(python: str | None, say: Callable[[str], None]) -> Checkup:
    return judge_environment(inspect_environment(python, say))


def attach(pid: int, seconds: float, on_tick: Callable[[float, Sensors], None]) -> Recording:
    stacks = Stacks()
    with tempfile.TemporaryDirectory(prefix="whyidle-") as folder:
        file = Path(folder, "stacks.json")
        seen = attaching.attach(pid, seconds, file, on_tick)
        content = b"" if seen.obstacle else file.read_bytes()
        found, standstills = pyspy.read(content, seen.folder, seen.sampled_ns, stacks)
    for each in standstills:
        each.rank = attaching.rank_of(each.pid)
    notes = ["The job ended while it was being sampled."] * seen.ended
    if not found:
        notes.append(f"There are no stacks: {seen.obstacle or 'py-spy found no Python there.'}")
        nothing = np.array([], dtype=np.int64)
        found = [Attached(pid, *seen.sampled_ns, nothing, nothing)]
    processes = [Process(rank, attached=each) for rank, each in enumerate(found)]
    return Recording(stacks, processes, seen.job, notes, standstills=standstills)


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
    plan = plan_of(setup) if setup and (setup.fixes or setup.own_terms) else None
    plan = online.plan(light) if online else plan
    with contextlib.ExitStack() as cleanup:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="whyidle-", ignore_cleanup_errors=True)
            folder = Path(cleanup.enter_context(temporary))
            environment = prepare_probe(folder, step_limit, light, plan)
        except OSError:
            cleanup.close()
            say("no temporary folder can be written, so the job runs unwatched; set TMPDIR")
            run_unwatched(command)
        commentary = Commentary(folder, say, show_early, gives_verdict=not online)

        def on_progress(progress: Progress, job_so_far: Callable[[], Job]) -> None:
            if online:
                online.follow(folder, job_so_far)
            commentary(progress, job_so_far)

        job = run_job(command, folder, environment, bool(step_limit), on_progress)
        on_exit(job.exit_code or 0)
        return online.end(folder, job) if online else live.read(folder, job)
