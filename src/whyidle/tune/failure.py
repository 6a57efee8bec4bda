"""Why a start of the job failed, and whether the protection is to blame."""

import re
import shlex
from collections.abc import Collection

from whyidle.probe.core.literals import without_secret_words
from whyidle.probe.protect import incidents
from whyidle.sandbox.workspace import Workspace

LAST_LINES = 15
LAST_BYTES = 20_000
MOST_REFUSALS = 6
OUT_OF_MEMORY = "out of memory"
KILLED = "it was killed, as when memory runs out"

_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory", re.IGNORECASE)
_REFUSED_WRITE = re.compile("Permission denied|Read-only file system|Value too large for defined")
WRITE_REMEDY = "Point the write into this folder, or work in a copy and pass --unprotected"


class OutOfTimeError(Exception):
    pass


class JobError(Exception):
    def __init__(self, reason: str, last_output: list[str], is_ours: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.last_output, self.is_ours = reason, last_output, is_ours


class HangError(Exception):
    """The job has stopped moving where no fix reaches."""

    def __init__(self, finding: str, advice: str) -> None:
        super().__init__(finding)
        self.advice = advice


def refusals_in(texts: list[str]) -> tuple[str, str] | None:
    """Return the refused connections, to complete "whyidle's protection ...", and the remedy."""
    peers = {text: peer for text in texts if (peer := incidents.peer_refused(text))}
    if not peers:
        return None
    shown = list(peers)[-MOST_REFUSALS:]
    others = f" and {len(peers) - len(shown)} more" * (len(peers) > len(shown))
    flags = [
        word for peer in dict.fromkeys(map(peers.get, shown)) for word in ("--allow-host", peer)
    ]
    remedy = f"If trials may read and change what is there, pass {shlex.join(map(str, flags))}"
    return ", ".join(shown) + others, remedy


def failure(workspace: Workspace, reason: str, harmless: Collection[str] = ()) -> JobError:
    with workspace.log.open("rb") as log:
        log.seek(max(workspace.log.stat().st_size - LAST_BYTES, 0))
        text = workspace.without_shadow(log.read()).decode(errors="replace")
    lines = [line for line in text.splitlines() if line.strip()][-LAST_LINES:]
    texts = [each for each in workspace.incidents() if each not in harmless]
    if refused := refusals_in(texts):
        what, remedy = refused
    elif texts or (workspace.protection.divert and _REFUSED_WRITE.search("".join(lines))):
        what, remedy = texts[-1] if texts else "probably refused a write", WRITE_REMEDY
    else:
        return JobError(reason, lines)
    return JobError(f"whyidle's protection {what}, and then {reason}. {remedy}", lines, True)


def crash(workspace: Workspace, exit_code: int, harmless: Collection[str]) -> JobError:
    error = failure(workspace, f"it ended with exit code {exit_code}", harmless)
    lines = error.last_output
    if any(map(_OUT_OF_MEMORY.search, lines)):
        return JobError(OUT_OF_MEMORY, lines)
    if error.is_ours:
        return error
    if exit_code == 137:
        return JobError(KILLED, lines)
    raised = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]+Error\b", line)]
    return (
        JobError(f"{error.reason} ({without_secret_words(raised[-1])[:160]})", lines)
        if raised
        else error
    )
