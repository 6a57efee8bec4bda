"""Starts the user's command with the probe on its path, and otherwise leaves it alone."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from whyidle.collect.host import process_tree
from whyidle.collect.progress import Progress
from whyidle.collect.sensors import Sensors
from whyidle.model.errors import InputError
from whyidle.model.plan import Plan
from whyidle.model.recording import Job

BOOT_FOLDER = Path(__file__).parents[1] / "probe" / "boot"
POLL_S = 0.2
SLOWEST_POLL_S = 2.0
# After one rank has reached --steps, the others get this long to reach it too.
RANK_PATIENCE_S = 10.0


def run_job(
    command: Sequence[str],
    folder: Path,
    step_limit: int | None,
    light: bool,
    plan: Plan | None,
    on_progress: Callable[[Progress, Callable[[], Job]], None],
) -> Job:
    """Run until the job ends. The probe writes its journals in `folder`."""
    started_ns = time.monotonic_ns()
    children: list[subprocess.Popen[bytes]] = []
    with _passing_signals_to(children):
        child = _start(command, prepare_probe(folder, step_limit, light, plan))
        children.append(child)
        with Sensors(child.pid, command, started_ns) as sensors:
            exit_code = _follow(child, Progress(folder), bool(step_limit), sensors, on_progress)
    return sensors.job(exit_code)


def run_unwatched(command: Sequence[str]) -> NoReturn:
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
    started_s, stop_by = time.monotonic(), float("inf")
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
        if progress.any_stopped:
            stop_by = min(stop_by, elapsed_s + RANK_PATIENCE_S)
            if progress.all_stopped or elapsed_s >= stop_by:
                _kill_tree(child)
                return 0


def prepare_probe(
    folder: Path, step_limit: int | None, light: bool, plan: Plan | None
) -> dict[str, str]:
    """Leave the plan where the probe looks for it, and give the environment that loads it."""
    if plan is not None:
        (folder / "plan.json").write_bytes(msgspec.json.encode(plan))
    path = [str(BOOT_FOLDER), os.environ.get("PYTHONPATH")]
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


@contextlib.contextmanager
def _passing_signals_to(children: list["subprocess.Popen[bytes]"]) -> Iterator[None]:
    def forward(number: int, _frame: object) -> None:
        for child in children:
            child.send_signal(number)

    def outlive(_number: int, _frame: object) -> None:
        """The terminal sends these to the job too. SIG_IGN would be inherited."""

    handlers = dict.fromkeys(
        (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2), forward
    )
    handlers |= dict.fromkeys((signal.SIGINT, signal.SIGQUIT), outlive)  # type: ignore[arg-type]
    # What nohup or a shell has set to be ignored must stay ignored in the job.
    before = {
        number: signal.signal(number, handler)
        for number, handler in handlers.items()
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _kill_tree(child: "subprocess.Popen[bytes]") -> None:
    for process in process_tree(child.pid):
        with contextlib.suppress(psutil.Error):
            # multiprocessing's tracker frees shared memory, and exits once the others have.
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
    child.kill()
    child.wait()
