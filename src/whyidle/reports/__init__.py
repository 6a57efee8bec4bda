"""Formatting only. A new format is one module and one line in FORMATS."""

from collections.abc import Callable
from pathlib import Path

from whyidle.model.errors import InputError
from whyidle.model.tuning import Result
from whyidle.reports import json

FORMATS: dict[str, Callable[[Result], bytes]] = {".json": json.render}


def format_for(path: Path) -> Callable[[Result], bytes]:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot write {path}: the name must end in {' or '.join(FORMATS)}.")
    return FORMATS[path.suffix.lower()]
