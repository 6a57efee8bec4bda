"""Watches a job that is running already: sensors, and py-spy's stacks, which pause nothing."""

import contextlib
import os
import shutil
import signal
import subprocess
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from whyidle.collect.sensors import Sensors
from whyidle.model.errors import InputError
from whyidle.model.recording import Job

POLL_S = 0.2
# Enough to give a share to within a few points, and few enough that py-spy stays cheap.
SAMPLES_WANTED = 500
RATES_HZ = (2, 50)
WRITING_PATIENCE_S = 10


@dataclass
class Attachment:
    job: Job
    folder: str  # The job's working folder, against which its relative paths count.
    sampled_ns: tuple[int, int]
    obstacle: str | None  # Why there are no stacks.
    ended: bool


def attach(
    pid: int, seconds: float, stacks_file: Path, on_tick: Callable[[float, Sensors], None]
) -> Attachment:
    process, command = _find(pid)
    folder = ""
    with contextlib.suppress(psutil.Error):
        folder = process.cwd()
    rate_hz = min(max(round(SAMPLES_WANTED / seconds), RATES_HZ[0]), RATES_HZ[1])
    log = stacks_file.with_suffix(".log")
    spy, started_ns = _start_spy(pid, rate_hz, stacks_file, log), time.monotonic_ns()
    try:
        with Sensors(pid, command) as sensors, contextlib.suppress(KeyboardInterrupt):
            while (left_s := seconds - (time.monotonic_ns() - started_ns) / 1e9) > 0:
                if not _is_alive(process):
                    break
                sensors.host.sample()
                on_tick(left_s, sensors)
                time.sleep(min(POLL_S, left_s))
    finally:
        sampled_ns = (started_ns, time.monotonic_ns())
        _end_spy(spy)
    job, ended = sensors.job(), not _is_alive(process)
    if ended and len(job.host) < 2:
        raise InputError(f"Process {pid} ended before it could be sampled.")
    obstacle = None
    if not stacks_file.exists() or not stacks_file.stat().st_size:
        obstacle = _why_no_stacks(log.read_text(errors="replace") if spy else None, pid)
    return Attachment(job, folder, sampled_ns, obstacle, ended)


def rank_of(pid: int) -> int | None:
    with contextlib.suppress(psutil.Error, KeyError, ValueError):
        return int(psutil.Process(pid).environ()["RANK"])
    return None


def _find(pid: int) -> tuple[psutil.Process, list[str]]:
    missing = InputError(f"There is no running process {pid}. nvidia-smi and ps list their ids.")
    try:
        process = psutil.Process(pid)
        if not _is_alive(process):
            raise missing
        return process, process.cmdline()
    except psutil.AccessDenied as error:
        raise InputError(f"Process {pid} is hidden from this user. Run this with sudo.") from error
    except (psutil.Error, ValueError, OverflowError) as error:
        raise missing from error


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _start_spy(pid: int, rate_hz: int, output: Path, log: Path) -> "subprocess.Popen[bytes] | None":
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (program := shutil.which("py-spy", path=folders)) is None:
        return None
    options = [
        "--nonblocking",
        "--idle",
        "--subprocesses",
        "--full-filenames",
        "--format",
        "speedscope",
    ]
    with log.open("wb") as stream:
        return subprocess.Popen(
            [program, "record", "--pid", str(pid), "--rate", str(rate_hz), "-o", output, *options],
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
        )


def _end_spy(spy: "subprocess.Popen[bytes] | None") -> None:
    if spy is not None:
        spy.send_signal(signal.SIGINT)  # On any other signal it writes nothing.
        with contextlib.suppress(subprocess.TimeoutExpired):
            spy.wait(WRITING_PATIENCE_S)
        spy.kill()
        spy.wait()


def _why_no_stacks(log: str | None, pid: int) -> str:
    if log is None:
        return "py-spy is not installed. Install it with: pip install py-spy"
    if _is_refused(pid) or "Permission" in log:
        return (
            f"reading them needs ptrace permission. Use sudo $(which whyidle) attach {pid} or, in "
            "Docker, start the container with --cap-add SYS_PTRACE."
        )
    errors = [line for line in log.splitlines() if line.startswith("Error")]
    return f"py-spy found no Python that it can read there ({(errors or ['no samples'])[0][:160]})."


def _is_refused(pid: int) -> bool:
    """py-spy, when it follows children, reports a refusal as finding no Python."""
    try:
        open(f"/proc/{pid}/mem", "rb").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
