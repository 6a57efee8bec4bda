"""One start of the user's command, sandboxed, which runs blocks of steps to order."""

import contextlib
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from whyidle.account.hangs import LEAST_STILL_S
from whyidle.collect.launcher import cannot_run, prepare_probe
from whyidle.collect.progress import RANK_PATIENCE_S, Progress
from whyidle.collect.sensors import Sensors
from whyidle.collect.suspension import Suspension
from whyidle.diagnose.verdict import diagnose
from whyidle.fixes import FIXES
from whyidle.fixes.setup import plan_of
from whyidle.model.errors import InputError
from whyidle.model.plan import Block, Plan, Setup
from whyidle.model.recording import Recording
from whyidle.model.report import Place
from whyidle.model.trial import BatchRead, BlockResult
from whyidle.probe.core import records
from whyidle.readers import live
from whyidle.sandbox.revision import Revision
from whyidle.sandbox.supervisor import NOT_CONFINED, NOT_STARTED, last_word
from whyidle.sandbox.workspace import Workspace
from whyidle.tune import neighbours
from whyidle.tune.examination import Baseline, Examination, examination_of
from whyidle.tune.failure import OUT_OF_MEMORY, HangError, JobError, OutOfTimeError, crash, failure
from whyidle.tune.jobs import lines_of_fixes, write_order
from whyidle.tune.measurement import Measurement

POLL_S = 0.02
TURN_POLL_S = 0.004  # Until a job is suspended, its workers get ahead for free.
HOST_SAMPLE_S, STILL_SAMPLE_S = 0.05, 1.0
LATER_LOOK = 0.2  # Each look for a hang reads the whole run.
STOP_PATIENCE_S = 3.0


class SandboxLauncher:
    """Starts jobs, each in a workspace of its own for as long as it lives."""

    now_s = staticmethod(time.monotonic)

    def __init__(self, command: Sequence[str], workspace: Workspace) -> None:
        self._command, self._latest = command, workspace
        self._jobs: dict[Workspace, TrialJob | None] = {workspace: None}
        self._names: dict[Workspace, str] = {}  # Of the version whose caches each one keeps.

    def version_for(self, applied: Setup) -> tuple[Sequence[str], Revision | None, str]:
        """Return the command to run, any files that stand in for today's, and the code's name."""
        return applied.fill(self._command), None, ""

    def plan_for(self, applied: Setup) -> Plan:
        return plan_of(applied)

    def start(self, applied: Setup, first: Block, harmless: Collection[str]) -> "TrialJob":
        alive = {place: job for place, job in self._jobs.items() if job and not job.is_over}
        if not all(job.has_room_beside_it for job in list(alive.values())[-1:]):
            raise JobError(OUT_OF_MEMORY, [])
        command, revision, name = self.version_for(applied)
        free = [n for n in self._jobs if n not in alive and self._names.setdefault(n, name) == name]
        workspace = self._latest = free[0] if free else self._latest.another()
        self._names[workspace], workspace.revision = name, revision
        ports = neighbours.other_ports(job.pid for job in alive.values())
        plan = replace(self.plan_for(applied), trial=first, ports=ports)
        job = self._jobs[workspace] = TrialJob(command, workspace, applied, plan, harmless)
        return job

    def incidents(self) -> list[str]:
        return [text for workspace in self._jobs for text in workspace.incidents()]

    def failure(self, reason: str) -> JobError:
        return failure(self._latest, reason)


class TrialJob:
    def __init__(
        self,
        command: Sequence[str],
        workspace: Workspace,
        applied: Setup,
        plan: Plan,
        harmless: Collection[str],
    ) -> None:
        self.applied = applied
        self._harmless = harmless
        self.calls = 0
        self.start_s: float | None = None  # Until its first step.
        self.longest_step_s = 0.0
        self.is_over = False
        self._workspace, self._folder = workspace, workspace.journals
        self._command = command
        self._number = self._ranks = 0
        self._is_waiting = False
        self._suspension: Suspension | None = None
        workspace.clear()
        self._announce_check(plan.trial)
        plan = replace(plan, protection=workspace.protection)
        self._progress = Progress(self._folder)
        self._started_s = time.monotonic()
        variables = neighbours.SHARING_VARIABLES | prepare_probe(self._folder, None, False, plan)
        self._supervisor = workspace.start(self._command, variables)
        self.pid = self._supervisor.pid
        self._sensors = Sensors(self.pid, self._command)

    @property
    def has_room_beside_it(self) -> bool:
        self._sensors.gpus.read()  # The job may have taken its memory since the latest reading.
        return neighbours.has_room_for_another(self.pid, self._sensors.gpus.machine())

    @property
    def switched_off(self) -> dict[str, str | None]:
        return self._progress.switched_off

    def order(self, block: Block | None) -> None:
        self._number, self._is_waiting = self._number + 1, False
        self._announce_check(block)
        # Only so many workers are sampled, and those places are wanted again.
        for place in self._folder.glob("worker-*") if block and block.diagnosis else ():
            place.unlink()
        write_order(self._folder, self._number, block)
        if self._suspension:
            self._suspension.end()
            self._suspension = None

    def _announce_check(self, block: Block | None) -> None:
        (link := self._folder / "check").unlink(missing_ok=True)
        if block and block.checks and not block.held_examples:  # Then only losses are compared.
            link.symlink_to(str(self._number + 1))

    def results(
        self, block: Block, patience_s: float, until_s: float
    ) -> tuple[list[BlockResult], list[BatchRead]]:
        progress, results, reads = self._progress, [], []
        heard_s, sampled_s, give_up_s = time.monotonic(), 0.0, math.inf
        ordered_s, look_s = heard_s, 0.0
        while True:
            time.sleep(TURN_POLL_S if block.takes_turns and self._number else POLL_S)
            has_exited, steps, now_s = (
                self._supervisor.poll() is not None,
                progress.steps,
                time.monotonic(),
            )
            for record in progress.update():
                if isinstance(record, records.BatchRead):
                    reads.append(msgspec.convert(record.fields, BatchRead))
                elif record.fields["number"] == self._number:
                    results.append(msgspec.convert(record.fields, BlockResult))
                    give_up_s = min(give_up_s, now_s + RANK_PATIENCE_S)
            heard_s = now_s if progress.is_paused else heard_s
            self.longest_step_s = max(self.longest_step_s, (now_s - heard_s) * bool(steps))
            if progress.steps > steps:
                heard_s, self.start_s = now_s, self.start_s or now_s - self._started_s
            is_whole = results and (
                len(results) >= (self._ranks or results[0].world_size) or now_s > give_up_s
            )
            if is_whole and not results[0].ended:
                self._is_waiting, self._ranks = True, len(results)
                break
            if has_exited or progress.stopped or (is_whole and now_s > give_up_s):
                self._judge_end(bool(results))
                break
            still_s = now_s - max(progress.active_s, ordered_s)
            if still_s > LEAST_STILL_S + 1 and now_s >= look_s:
                self._look_for_hang(block)
                look_s = now_s + LATER_LOOK * still_s
            if (silence_s := now_s - heard_s) >= patience_s:
                self.close()
                reason = f"it hung or crawled: no step for {silence_s:.0f} s"
                raise failure(self._workspace, reason, self._harmless)
            if now_s >= until_s:
                raise OutOfTimeError
            is_sampled = block.diagnosis or still_s > STILL_SAMPLE_S
            if is_sampled and now_s >= sampled_s + (
                HOST_SAMPLE_S if block.diagnosis else STILL_SAMPLE_S
            ):
                self._sensors.host.sample()
                sampled_s = now_s
        if block.takes_turns and self._is_waiting:
            self._suspension = Suspension(self.pid)
        self.calls = results[0].calls_so_far if results else max(self.calls, progress.steps)
        return results, [read for read in reads if read.check == self._number + 1]

    def _look_for_hang(self, block: Block) -> None:
        """Raise if the job hangs, by the evidence that `run` uses. A long download is no hang."""
        report = diagnose(self.recording())
        if report.verdict != "hang":
            return
        fixes, finding = [*self.applied.fixes, *block.fixes], report.findings[0]
        where = finding.message[0].lower() + finding.message[1:-1]
        if self._progress.is_paused:
            fixes = [name for name in fixes if FIXES[name].reaches_evaluation]
        error = failure(self._workspace, f"it hung: {where}", self._harmless)
        if fixes or error.is_ours or (self.applied.flags and not self._progress.is_paused):
            raise error
        raise HangError(f"The job hangs: {where}.", finding.advice[0])

    def _judge_end(self, has_results: bool) -> None:
        exit_code, answer = self._supervisor.poll(), self.close()
        if answer.startswith(NOT_STARTED):
            raise cannot_run(self._command[0], answer.removeprefix(NOT_STARTED), "tune")
        if answer.startswith(NOT_CONFINED):
            raise InputError(f"A trial could not be set up: {answer}")
        if exit_code:
            raise crash(self._workspace, exit_code, self._harmless)
        if self._progress.stopped or not (has_results or self._number):
            recording = self.recording()
            notes = recording.notes[-1:] if self._progress.stopped else []
            reason = recording.obstacle or "".join(notes) or "it ended after too few steps to time"
            raise failure(self._workspace, reason.rstrip("."))

    def examine(self, baseline: Baseline, diagnosis: Measurement) -> Examination:
        return examination_of(baseline, self.recording(), diagnosis)

    def recording(self) -> Recording:
        return live.read(self._folder, self._sensors.job(), self._without_shadow)

    def _without_shadow(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return map(self._workspace.without_shadow, lines)

    def lines_of_fixes(self) -> dict[str, list[Place]]:
        return lines_of_fixes(self._progress, self._without_shadow)

    def close(self) -> str:
        """End the job, letting it free what it shares, and return the supervisor's last word."""
        if self.is_over:
            return ""
        self.is_over = True
        try:
            if self._is_waiting:
                with contextlib.suppress(OSError):
                    self.order(None)
                    self._await_stop()
        finally:
            self._sensors.gpus.stop()
            self._progress.cache.close()  # Or its memory would outlast the job.
            output = self._supervisor.communicate()[0]
        return last_word(output)

    def _await_stop(self) -> None:
        until_s = time.monotonic() + STOP_PATIENCE_S
        while not self._progress.has_stopped and time.monotonic() < until_s:
            time.sleep(POLL_S)
            self._progress.update()
