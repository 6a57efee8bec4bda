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
    from whyidle.model.comparison import Result
    from whyidle.model.recording import Recording
    from whyidle.model.tuning import Tuning
    from whyidle.reports import GetDetail

Outputs = Annotated[
    list[Path] | None,
    typer.Option(
        "-o",
        "--output",
        metavar="FILE",
        help="Also write the report as .html, .md or .json; after tuning, a patch as .diff.",
    ),
]


def say(text: str) -> None:
    from whyidle.reports.text import printable

    with contextlib.suppress(OSError):
        print(f"whyidle: {printable(text)}", file=sys.stderr, flush=True)


def check_outputs(
    outputs: Sequence[Path], inputs: Sequence[Path] = (), tunes: bool = False
) -> None:
    """Before any work, so that a long run is not wasted on a misspelt name."""
    from whyidle.reports import format_for

    for path in outputs:
        format_for(path)
        if is_patch(path) and not tunes:
            raise InputError(
                f"Cannot write {path}: only tune and run --auto prove a change to patch."
            )
        check_writable(path, inputs)


def is_patch(path: Path) -> bool:
    return path.suffix.lower() in (".diff", ".patch")


def tell_of_patch(tuning: "Tuning", outputs: Sequence[Path]) -> None:
    from whyidle.model.secrets import command_line
    from whyidle.reports.diff import why_no_patch

    for path in filter(is_patch, outputs):
        if tuning.patch:
            tuning.next = command_line(["git", "apply", str(path)])
            rest = {fix: None for each in tuning.edits if not each.in_patch for fix in each.fixes}
            tuning.notes += [f"{path} leaves out {', '.join(rest)}: do that by hand."] * bool(rest)
        else:
            tuning.notes.append(f"{path} holds no patch: {why_no_patch(tuning).rstrip('.')}.")


def check_writable(path: Path, inputs: Sequence[Path] = ()) -> None:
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


def save_trace(recording: "Recording", path: Path) -> None:
    from whyidle.readers import exported_trace

    if not any(each.timeline for each in recording.processes):
        return say(f"{path} was not written: no steps were profiled. Let the job run for 30.")
    try:
        write_whole(path, exported_trace.encode(recording, compressed=path.suffix == ".gz"))
    except InputError as error:
        return say(str(error))
    return say(f"saved {path}; open it at ui.perfetto.dev")
