"""What the commands that report have in common."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.model.recording import Recording
    from whyidle.model.tuning import Result
    from whyidle.reports import GetDetail

Outputs = Annotated[
    list[Path] | None,
    typer.Option(
        "-o", "--output", metavar="FILE", help="Also write the report here: .html, .md or .json."
    ),
]


def say(text: str) -> None:
    from whyidle.reports.text import printable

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


def show(report: "Result", on_stderr: bool) -> None:
    from whyidle.reports import screen

    screen.show(report, on_stderr)


def write(
    report: "Result", outputs: Sequence[Path], get_detail: "GetDetail" = lambda: None
) -> None:
    from whyidle.reports import format_for

    for path in outputs:
        write_whole(path, format_for(path)(report, get_detail))


def write_whole(path: Path, content: bytes) -> None:
    """Ctrl-C waits until the file is complete."""
    mask = getattr(signal, "pthread_sigmask", None)  # Windows has none.
    held = mask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM}) if mask else set()
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if mask:
            mask(signal.SIG_SETMASK, held)


def prepare_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot save in {folder}: choose a folder that you may write.")


def save_recording(recording: "Recording", folder: Path) -> None:
    """The report is still worth showing if this fails."""
    from whyidle.readers import storage

    try:
        say(f"saved {storage.save(recording, folder)}")
    except OSError as error:
        say(f"Cannot save in {folder}: {error.strerror}.")
