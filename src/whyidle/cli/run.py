import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.cli import output
from whyidle.collect.system import require_linux
from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.model.plan import Setup
    from whyidle.model.report import Report


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The job, as you run it.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="End the job after N steps, before it saves."),
    ] = None,
    light: Annotated[bool, typer.Option("--light", help="Open no profiler window.")] = False,
    apply: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Apply the fixes in this whyidle.toml.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the recording in this folder.")
    ] = None,
    outputs: output.Outputs = None,
) -> None:
    """Run a training command, unmodified, and say where its time goes."""
    if not command:
        raise InputError("Give the command to run, such as: whyidle run -- python train.py")
    from whyidle.fixes import setup as setups

    setup = setups.load(apply) if apply else None
    for name, value in setup.flags.items() if setup else ():
        if not any(f"{{{name}}}" in argument for argument in command):
            output.say(f"{name}={value} is not applied: the command has no {{{name}}}")
    raise typer.Exit(watch(command, steps, light, save, outputs or [], True, setup))


def watch(
    command: list[str],
    steps: int | None,
    light: bool,
    save: Path | None,
    outputs: list[Path],
    on_stderr: bool,
    setup: "Setup | None" = None,
) -> int:
    """Run, report, and give the job's exit code, whatever goes wrong after it has ended."""
    require_linux("run")
    from whyidle import api

    if save is not None:
        output.prepare_folder(save)
    output.check_outputs(outputs)
    exit_codes: list[int] = []
    try:
        recording = api.record(
            command, steps, light, setup, output.say, _show_early, exit_codes.append
        )
        if save is not None:
            output.save_recording(recording, save)
        report, get_detail = api.diagnose_in_detail(recording)
        with contextlib.suppress(OSError, SystemExit):  # Rich exits when its pipe is closed.
            print(file=sys.stderr)
            if report.exit_code:
                output.say(f"the job ended with exit code {report.exit_code}; until then:")
            output.show(report, on_stderr)
        output.write(report, outputs, get_detail)
    except Exception as error:
        if not exit_codes:
            raise
        output.say(str(error) if isinstance(error, InputError) else f"no report: {error!r}")
    return exit_codes[0]


def _show_early(report: "Report") -> None:
    output.say("the verdict so far; the job goes on")
    with contextlib.suppress(SystemExit):
        output.show(report, on_stderr=True)
