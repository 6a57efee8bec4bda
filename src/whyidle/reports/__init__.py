"""Formatting only. A new format is one module and one line in FORMATS."""

import importlib
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from whyidle.model.comparison import Result
from whyidle.model.detail import Detail
from whyidle.model.errors import InputError
from whyidle.model.report import Report
from whyidle.model.secrets import harmless_next_step
from whyidle.model.tuning import Tuning
from whyidle.probe.core.literals import without_secret_literals

# It takes a second look at the recording, so only a format that draws it asks.
GetDetail = Callable[[], Detail | None]

FORMATS = {".json": "json", ".html": "html", ".md": "markdown", ".diff": "diff", ".patch": "diff"}


def format_for(path: Path) -> Callable[[Result, GetDetail], bytes]:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot write {path}: the name must end in one of {', '.join(FORMATS)}.")
    module = importlib.import_module(f"{__name__}.{FORMATS[path.suffix.lower()]}")
    if FORMATS[path.suffix.lower()] == "diff":  # A patch applies only with its lines as they are.
        return module.render  # type: ignore[no-any-return]
    return lambda result, get_detail: module.render(_without_secrets(result), get_detail)


def _without_secrets(result: Result) -> Result:
    """The terminal shows the command and the edits as they are, and a file does not."""
    if not isinstance(result, Report):
        return result
    others = list(map(_without_secrets, result.other_jobs))
    result = replace(
        result, next=result.next and harmless_next_step(result.next), other_jobs=others
    )
    if not isinstance(result, Tuning):
        return result
    edits = [replace(n, before=_lines(n.before), after=_lines(n.after)) for n in result.edits]
    return replace(result, edits=edits, patch=_lines(result.patch))


def _lines(source: str | None) -> str | None:
    """Each by itself, since a patch may begin or end inside a string."""
    return source and "".join(
        line if line.startswith(("# Not in", "--- ", "+++ ")) else _line(line)
        for line in source.splitlines(keepends=True)
    )


def _line(line: str) -> str:
    text = line.rstrip("\r\n")
    return without_secret_literals(text) + line[len(text) :]
