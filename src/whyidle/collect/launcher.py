"""Starts the user's command with the probe on its path, and otherwise leaves it alone."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from whyidle.collect.host import process_tree
from whyidle.collect.progress import Progress
from whyidle.collect.sensors import Sensors
from whyidle.collect.signals import SignalRelay
from whyidle.model.errors import InputError
from whyidle.model.plan import Plan
from whyidle.model.recording import Job
from whyidle.probe.core import temporary

BOOT_FILE = Path(__file__).resolve().parents[1] / "probe" / "boot" / "sitecustomize.py"
POLL_S = 0.2
SLOWEST_POLL_S = 2.0


def run_job(
    command: Sequence[str],
    folder: Path,
    environment: dict[str, str],
    may_stop: bool,
    on_progress: Callable[[Progress, Callable[[], Job]], None],
) -> Job:
    """Run until the job ends. The probe writes its journals in `folder`."""
    started_ns = time.monotonic_ns()
    with SignalRelay() as signals:
        child = _start(command, environment)
        signals.begin(child, command)
        with Sensors(child.pid, command, started_ns) as sensors:
            exit_code = _follow(child, Progress(folder, child.pid), may_stop, sensors, on_progress)
    return sensors.job(exit_code)


def run_unwatched(command: Sequence[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise cannot_run(command[0], error.strerror, "run") from error


def _follow(
    child: "subprocess.Popen[bytes]",
    progress: Progress,
    may_stop: bool,
    sensors: Sensors,
    on_progress: Callable[[Progress, Callable[[], Job]], None],
) -> int:
    started_s = time.monotonic()
    # Waiting with a timeout would poll, and wake this process dozens of times a second.
    waiter = threading.Thread(target=child.wait, daemon=True)
    waiter.start()
    while True:
        elapsed_s = time.monotonic() - started_s
        poll_s = POLL_S if may_stop else min(max(POLL_S, elapsed_s / 30), SLOWEST_POLL_S)
        waiter.join(poll_s)
        if (status := child.returncode) is not None:
            return 128 - status if status < 0 else status
        # Our own trouble, such as a vanished folder or a closed terminal, must not end the job.
        with contextlib.suppress(OSError):
            sensors.host.sample()
            progress.update()
            on_progress(progress, sensors.job)
        if progress.has_stopped:
            _kill_tree(child)
            _remove_temporaries(progress.folder)
            return 0


def prepare_probe(
    folder: Path, step_limit: int | None, light: bool, plan: Plan | None
) -> dict[str, str]:
    """Leave the plan where the probe looks for it, and give the environment that loads it."""
    if plan is not None:
        (folder / "plan.json").write_text(json.dumps(msgspec.to_builtins(plan)))
    boot = folder / "boot"
    boot.mkdir()
    (boot / BOOT_FILE.name).symlink_to(BOOT_FILE)
    # A file in the cache's place: on a full disk, Python would cache bytecode that is cut short.
    (boot / "__pycache__").touch()
    path = [str(boot), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "WHYIDLE_JOURNAL": str(folder),
        "WHYIDLE_STEPS": str(step_limit or ""),
        "WHYIDLE_LIGHT": "1" if light else "",
    }


def _start(command: Sequence[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise cannot_run(command[0], error.strerror, "run") from error


def cannot_run(name: str, reason: str | None, verb: str) -> InputError:
    if name.endswith(".py"):
        remedy = f"Name the interpreter: whyidle {verb} -- python {name}"
    elif re.match(r"\w+=", name):
        remedy = f"Set variables before whyidle: {name.partition('=')[0]}=... whyidle {verb} -- ..."
    elif " " in name:
        remedy = "Give the command after -- without quotes around it."
    else:
        remedy = "Check that it runs by itself in this shell."
    return InputError(f"Cannot run {name!r}: {reason}. {remedy}")


def _remove_temporaries(folder: Path) -> None:
    """Those that Python would have removed, had the job come to its own end."""
    for link in folder.glob(f"{temporary.LINK_PREFIX}*"):
        path = link.readlink()
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                path.unlink()


def _kill_tree(child: "subprocess.Popen[bytes]") -> None:
    for process in process_tree(child.pid):
        with contextlib.suppress(psutil.Error):
            # multiprocessing's tracker frees shared memory, and exits once the others have.
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
    child.kill()
    child.wait()
