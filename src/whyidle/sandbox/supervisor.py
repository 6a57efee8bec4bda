"""The parent of one trial: confines it, runs it, and leaves none of its processes behind.

It reads its orders from the first line of stdin, and ends the trial when stdin closes, as it does
even if whyidle itself is killed.
"""

import contextlib
import errno
import functools
import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from whyidle.probe.protect import incidents
from whyidle.probe.protect.hosts import Endpoint
from whyidle.probe.protect.shadow import SHARED_MEMORY
from whyidle.sandbox import confinement
from whyidle.sandbox.connections import Connections
from whyidle.sandbox.file_calls import FileCalls
from whyidle.sandbox.removal import remove
from whyidle.sandbox.revision import put_in_place
from whyidle.sandbox.system_calls import Call, Rule, Verdict, hold_calls, judge_calls

CONFINED, NOT_CONFINED, NOT_STARTED = "confined: ", "not confined: ", "not started: "
NOT_SUPERVISED = "not supervised: "
TRACKER_PATIENCE_S = 1.0


class NoFilterError(Exception):
    pass


def last_word(output: bytes) -> str:
    """Before it, the loader or a .pth file may have printed warnings."""
    return output.decode(errors="replace").strip().rpartition("\n")[2]


def _in_overlay(overlaid: list[str], path: str) -> str:
    """Return a path whose entry can be changed privately, or that is a folder above those."""
    folder = Path(os.path.realpath(os.path.dirname(path)))
    is_above = any(Path(each).is_relative_to(path) for each in overlaid)
    if not (is_above or any(map(folder.is_relative_to, overlaid))):
        raise OSError(0, f"{folder} has no overlay for its old files")
    return path


def _confine(orders: dict[str, Any]) -> list[str]:
    """Gives the folders that were overlaid."""
    if orders["method"] == "none":
        return []
    overlaid = []
    with open(orders["canary"], "rb") as canary:
        if orders["method"] == "landlock":
            confinement.landlock(orders["scratch"])
        else:
            overlaid = confinement.read_only_mounts(orders["scratch"], orders["overlays"])
        with contextlib.suppress(OSError):
            Path(orders["canary"]).write_text("written")
        if canary.read():
            Path(orders["canary"]).write_text("")
            raise OSError(0, "a write got through")
    put_in_place(orders["replaced"], functools.partial(_in_overlay, overlaid))
    return overlaid


def _end_descendants() -> None:
    started_s = time.monotonic()
    while processes := psutil.Process().children(recursive=True):
        patient = time.monotonic() - started_s < TRACKER_PATIENCE_S
        for process in processes:
            with contextlib.suppress(psutil.Error):
                # multiprocessing's tracker frees shared memory, and exits once the others have.
                if not (patient and "resource_tracker" in " ".join(process.cmdline())):
                    process.kill()
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _is_descendant(pid: int) -> bool:
    return any(each.pid == os.getpid() for each in psutil.Process(pid).parents())


def _judge_signal(record: Callable[[str], None], call: Call) -> Verdict:
    """A script may end the user's own processes, as with pkill."""
    target = call.integer(0)
    with contextlib.suppress(psutil.NoSuchProcess):
        if target and not _is_descendant(abs(target)):
            record("refused a signal to a process outside the trial")
            return errno.EPERM
    return None


def _start(orders: dict[str, Any], rules: list[Rule]) -> "subprocess.Popen[bytes]":
    """The filter binds the thread that sets it and its children, and this one has to answer."""

    def start(log: BinaryIO) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            orders["command"] or ["/bin/sh", "-c", "kill -CONT $$"],
            cwd=orders["folder"],
            env=orders["environment"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # A script's `kill 0` must not reach this process.
        )

    with ThreadPoolExecutor(1) as filtered, open(orders["log"], "wb") as log:
        if rules:
            try:
                listener = filtered.submit(hold_calls, rules).result()
            except OSError as error:
                raise NoFilterError(error.strerror) from error
            threading.Thread(target=judge_calls, args=(listener, rules), daemon=True).start()
        return filtered.submit(start, log).result()


def main() -> int:
    orders = json.loads(sys.stdin.readline())
    confinement.adopt_orphans()
    with contextlib.suppress(OSError):
        # If a trial's batch exhausts the memory, the kernel should end it and nothing else.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        overlaid = _confine(orders)
    except OSError as error:
        print(NOT_CONFINED + str(error.strerror))
        return 1
    record = functools.cache(functools.partial(incidents.record, orders["scratch"]))
    files = FileCalls([orders["scratch"], *overlaid], record)
    rules = Connections([Endpoint(*each) for each in orders["allowed_hosts"]], record).rules()
    rules.append(Rule((62, 129), functools.partial(_judge_signal, record), only_if=(1, 0xFF)))
    rules += files.rules() if orders["method"] != "none" and SHARED_MEMORY not in overlaid else []
    try:
        job = _start(orders, rules if orders["is_supervised"] else [])
    except NoFilterError as error:
        print(NOT_SUPERVISED + str(error))
        return 1
    except OSError as error:
        print(NOT_STARTED + str(error.strerror))
        return 1
    if not orders["command"]:
        is_answered = not job.wait()
        print(CONFINED + json.dumps(overlaid) if is_answered else NOT_SUPERVISED + "it is too old")
        return 0
    while job.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    status = job.returncode or 0
    _end_descendants()
    for path in filter(os.path.lexists, files.made):
        with contextlib.suppress(OSError):
            remove(Path(path))
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
