"""Runs the user's command once as a trial, within the budget, and ends it whatever it does."""

import math
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from whyidle.collect.launcher import cannot_run, prepare_probe
from whyidle.collect.progress import Progress
from whyidle.collect.sensors import Sensors
from whyidle.fixes import FIXES
from whyidle.model.errors import InputError
from whyidle.model.plan import Plan, Setup, TimedSteps
from whyidle.readers import live
from whyidle.sandbox.supervisor import NOT_CONFINED, NOT_STARTED, last_word
from whyidle.sandbox.workspace import Workspace
from whyidle.tune.candidates import SLOW_START_S
from whyidle.tune.measurement import Measurement, measure

POLL_S = 0.05
# A trial has hung when it is silent this many times longer than the plain job ever was.
PATIENCE = 5
LEAST_PATIENCE_S = 20.0
MOST_NOTES = 3
LAST_LINES = 15
LAST_BYTES = 20_000

_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory", re.IGNORECASE)
_REFUSED_WRITE = re.compile("Permission denied|Read-only file system|Value too large for defined")
UPLOAD_REMEDY = "Turn the job's uploads off while tuning, or pass --allow-host HOST"
WRITE_REMEDY = "Point the write into this folder, or work in a copy and pass --unprotected"


class OutOfTimeError(Exception):
    pass


@dataclass
class Failure:
    reason: str
    last_output: list[str]
    is_ours: bool = False  # Whether the protection caused it, and not the job.


class Runner:
    def __init__(self, command: Sequence[str], workspace: Workspace, budget_s: float) -> None:
        self.run_s = 0.0  # How long an ordinary run takes, from the latest ones.
        self.notes: list[str] = []  # What the protection did to runs that went on all the same.
        self._command = command
        self._workspace = workspace
        self._started_s = time.monotonic()
        self._budget_s = budget_s
        self._patience_s = math.inf

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    @property
    def left_s(self) -> float:
        return self._budget_s - self.elapsed_s

    def run(self, setup: Setup, timed_steps: TimedSteps) -> Measurement | Failure:
        if self.left_s < self.run_s:
            raise OutOfTimeError
        workspace, command = self._workspace, setup.fill(self._command)
        workspace.clear()
        plan = Plan(setup.fixes, setup.loader, timed_steps, workspace.protection)
        variables = prepare_probe(workspace.journals, None, not timed_steps.diagnose, plan)
        supervisor = workspace.start(command, variables)
        started_ns = time.monotonic_ns()
        start_s = sum(FIXES[name].start_s for name in setup.fixes)
        patience_s = self._patience_s + start_s
        try:
            with Sensors(supervisor.pid, command) as sensors:
                silence_s = self._follow(supervisor, sensors, patience_s)
        finally:
            answer = last_word(supervisor.communicate()[0])
        if answer.startswith(NOT_STARTED):
            raise cannot_run(command[0], answer.removeprefix(NOT_STARTED), "tune")
        if answer.startswith(NOT_CONFINED):
            raise InputError(f"A trial could not be set up: {answer}")
        if silence_s >= patience_s:
            return self._failure(f"it hung or crawled: no step for {silence_s:.0f} s")
        for journal in workspace.journals.glob("*.jsonl"):
            journal.write_bytes(workspace.without_shadow(journal.read_bytes()))
        recording = live.read(workspace.journals, sensors.job())
        measurement = measure(recording)
        if supervisor.returncode and (measurement is None or not measurement.facts.stopped):
            return self._crash(supervisor.returncode)
        if measurement is None:
            reason = recording.obstacle or "it ended after too few steps to time"
            return self._failure(reason.rstrip("."))
        done = (f"whyidle's protection {each}." for each in workspace.incidents())
        self.notes = list(dict.fromkeys([*self.notes, *done]))[:MOST_NOTES]
        if self._patience_s == math.inf:
            self._patience_s = max(PATIENCE * silence_s, LEAST_PATIENCE_S)
        if not timed_steps.diagnose and start_s < SLOW_START_S:
            self.run_s = (time.monotonic_ns() - started_ns) / 1e9
        return measurement

    def _follow(
        self, supervisor: "subprocess.Popen[bytes]", sensors: Sensors, patience_s: float
    ) -> float:
        """Until the trial is over. Gives the longest time that passed without a step."""
        progress = Progress(self._workspace.journals)
        heard_s = time.monotonic()
        steps, longest_s = 0, 0.0
        while supervisor.poll() is None and not progress.has_stopped and longest_s < patience_s:
            if self.left_s <= 0:
                raise OutOfTimeError
            time.sleep(POLL_S)
            progress.update()
            now_s = time.monotonic()
            longest_s = max(longest_s, now_s - heard_s)
            if progress.steps > steps:
                steps, heard_s = progress.steps, now_s
            sensors.host.sample()
        return longest_s

    def _failure(self, reason: str) -> Failure:
        with self._workspace.log.open("rb") as log:
            log.seek(max(self._workspace.log.stat().st_size - LAST_BYTES, 0))
            text = self._workspace.without_shadow(log.read()).decode(errors="replace")
        lines = [line for line in text.splitlines() if line.strip()][-LAST_LINES:]
        ours = self._workspace.incidents()[-1:]
        if not ours and self._workspace.protection.divert and _REFUSED_WRITE.search("".join(lines)):
            ours = ["probably refused a write"]
        if not ours:
            return Failure(reason, lines)
        remedy = UPLOAD_REMEDY if ours[0].startswith("refused to send") else WRITE_REMEDY
        return Failure(f"whyidle's protection {ours[0]}, and then {reason}. {remedy}", lines, True)

    def _crash(self, exit_code: int) -> Failure:
        failure = self._failure(f"it ended with exit code {exit_code}")
        if any(map(_OUT_OF_MEMORY.search, failure.last_output)):
            return Failure("out of memory", failure.last_output)
        if failure.is_ours:
            return failure
        if exit_code == 137:
            failure.reason = "it was killed, as when memory runs out"
        elif errors := [line for line in failure.last_output if re.match(r"[\w.]+Error\b", line)]:
            failure.reason += f" ({errors[-1][:160]})"
        return failure
