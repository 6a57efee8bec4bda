"""The parent of one trial: confines it, runs it, and leaves none of its processes behind.

It reads its orders from the first line of stdin, and ends the trial when stdin closes, as it does
even if whyidle itself is killed.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from whyidle.sandbox import confinement

CONFINED, NOT_CONFINED, NOT_STARTED = "confined: ", "not confined: ", "not started: "
TRACKER_PATIENCE_S = 1.0


def last_word(output: bytes) -> str:
    """Before it, the loader or a .pth file may have printed warnings."""
    return output.decode(errors="replace").strip().rpartition("\n")[2]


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
    if not orders["command"]:
        print(CONFINED + json.dumps(overlaid))
        return 0
    try:
        with open(orders["log"], "wb") as log:
            job = subprocess.Popen(
                orders["command"],
                cwd=orders["folder"],
                env=orders["environment"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # A script's `kill 0` must not reach this process.
            )
    except OSError as error:
        print(NOT_STARTED + str(error.strerror))
        return 1
    while job.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    status = job.returncode or 0
    _end_descendants()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
