"""Formatting only. A new format is one module and one line in FORMATS."""

import importlib
from collections.abc import Callable
from pathlib import Path

from whyidle.model.detail import Detail
from whyidle.model.errors import InputError
from whyidle.model.tuning import Result

# It takes a second look at the recording, so only a format that draws it asks.
GetDetail = Callable[[], Detail | None]

FORMATS = {".json": "json", ".html": "html", ".md": "markdown", ".diff": "diff", ".patch": "diff"}


def format_for(path: Path) -> Callable[[Result, GetDetail], bytes]:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot write {path}: the name must end in one of {', '.join(FORMATS)}.")
    module = importlib.import_module(f"{__name__}.{FORMATS[path.suffix.lower()]}")
    return module.render  # type: ignore[no-any-return]
