"""What the commands that report have in common."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.model.report import Report

Outputs = Annotated[
    list[Path] | None,
    typer.Option("-o", "--output", metavar="FILE", help="Also write the report here, as .json."),
]


def say(text: str) -> None:
    from whyidle.reports.terminal import printable

    with contextlib.suppress(OSError):
        print(f"whyidle: {printable(text)}", file=sys.stderr, flush=True)


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path] = ()) -> None:
    """Before any work, so that a long run is not wasted on a misspelt name."""
    from whyidle.reports import format_for

    for path in outputs:
        format_for(path)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: choose a file in a folder that you may write.")
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise InputError(f"{path} is an input. Choose another name for the report.")


def show(report: "Report", on_stderr: bool) -> None:
    from rich.console import Console

    from whyidle.reports import terminal

    terminal.show(report, Console(stderr=on_stderr, highlight=False))


def write(report: "Report", outputs: Sequence[Path]) -> None:
    from whyidle.reports import format_for

    for path in outputs:
        try:
            path.write_bytes(format_for(path)(report))
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
