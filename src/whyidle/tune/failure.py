"""Why a start of the job failed, and whether the protection is to blame."""

import re

from whyidle.sandbox.workspace import Workspace

LAST_LINES = 15
LAST_BYTES = 20_000

_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory", re.IGNORECASE)
_REFUSED_WRITE = re.compile("Permission denied|Read-only file system|Value too large for defined")
UPLOAD_REMEDY = "Turn the job's uploads off while tuning, or pass --allow-host HOST"
WRITE_REMEDY = "Point the write into this folder, or work in a copy and pass --unprotected"


class OutOfTimeError(Exception):
    pass


class JobError(Exception):
    def __init__(self, reason: str, last_output: list[str], is_ours: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.last_output, self.is_ours = reason, last_output, is_ours


def failure(workspace: Workspace, reason: str) -> JobError:
    with workspace.log.open("rb") as log:
        log.seek(max(workspace.log.stat().st_size - LAST_BYTES, 0))
        text = workspace.without_shadow(log.read()).decode(errors="replace")
    lines = [line for line in text.splitlines() if line.strip()][-LAST_LINES:]
    ours = workspace.incidents()[-1:]
    if not ours and workspace.protection.divert and _REFUSED_WRITE.search("".join(lines)):
        ours = ["probably refused a write"]
    if not ours:
        return JobError(reason, lines)
    remedy = UPLOAD_REMEDY if ours[0].startswith("refused to send") else WRITE_REMEDY
    return JobError(f"whyidle's protection {ours[0]}, and then {reason}. {remedy}", lines, True)


def crash(workspace: Workspace, exit_code: int) -> JobError:
    error = failure(workspace, f"it ended with exit code {exit_code}")
    lines = error.last_output
    if any(map(_OUT_OF_MEMORY.search, lines)):
        return JobError("out of memory", lines)
    if error.is_ours:
        return error
    if exit_code == 137:
        return JobError("it was killed, as when memory runs out", lines)
    raised = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]+Error\b", line)]
    return JobError(f"{error.reason} ({raised[-1][:160]})", lines) if raised else error
