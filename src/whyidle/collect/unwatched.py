"""Looks among the job's processes for a reason why the probe cannot have loaded."""

import contextlib
import itertools
import os
import re
import time
from pathlib import Path

import psutil

from whyidle.collect.host import process_tree

LEAST_AGE_S = 2.0
CONTAINER_PROGRAMS = {
    "docker",
    "podman",
    "nerdctl",
    "singularity",
    "apptainer",
    "enroot",
    "kubectl",
}
CONTAINER_VERBS = {"run", "exec", "start", "compose"}
_PYTHON = re.compile(r"python[\d.]*t?")
_ISOLATING = re.compile(r"-[BbdOPqsuvx]*([IES])[A-Za-z]*")
_HELPERS = re.compile(r"resource_tracker|forkserver|\bpip\b|bin/conda")


def why_unwatched(pid: int, folder: Path) -> str | None:
    for process in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            is_lasting = time.time() - process.create_time() >= LEAST_AGE_S
            if is_lasting and (reason := _reason(process, folder)):
                return reason
    return None


def _reason(process: psutil.Process, folder: Path) -> str | None:
    program, *arguments = process.cmdline() or [""]
    if Path(program).name in CONTAINER_PROGRAMS and CONTAINER_VERBS.intersection(arguments[:4]):
        return (
            f"the command starts a container with {Path(program).name}, where whyidle may see no "
            "steps. Install whyidle there, and put it inside: ... IMAGE whyidle run -- python ..."
        )
    if not _PYTHON.fullmatch(Path(program).name) or _HELPERS.search(" ".join(arguments[:4])):
        return None
    said = f"Python (process {process.pid}) runs without whyidle's hooks"
    options = itertools.takewhile(lambda each: each.startswith("-"), arguments)
    if flag := next(filter(None, map(_ISOLATING.fullmatch, options)), None):
        return f"{said}, because of its option -{flag[1]}. Leave that out."
    variables = process.environ()
    if str(folder / "boot") not in variables.get("PYTHONPATH", "").split(os.pathsep):
        return f'{said}, because PYTHONPATH was replaced. Add to it: PYTHONPATH="$PYTHONPATH:..."'
    if "WHYIDLE_JOURNAL" not in variables:
        return f"{said}, because its environment was cleared. Pass the WHYIDLE_* variables on."
    return None
