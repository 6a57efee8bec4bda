import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.cli import output
from whyidle.cli.tune import Allow
from whyidle.collect.system import require_linux
from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.model.plan import Setup
    from whyidle.model.report import Report
    from whyidle.model.tuning import Risk


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The job, as you run it.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="End the job after N steps, before it saves."),
    ] = None,
    light: Annotated[
        bool, typer.Option("--light", help="Profile no steps: less overhead, and less detail.")
    ] = False,
    apply: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Apply the fixes in this whyidle.toml.")
    ] = None,
    auto: Annotated[
        bool, typer.Option("--auto", help="Try fixes as it trains, and keep those that help.")
    ] = False,
    allow: Annotated[
        Allow | None,
        typer.Option(
            help="What --auto may change. exact: nothing in the results. numerics: rounding and "
            "random draws.",
            show_default="exact",
            metavar="exact|numerics",
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the recording in this folder.")
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the profiled steps here, for Perfetto."),
    ] = None,
    outputs: output.Outputs = None,
) -> None:
    """Run your command, and say where its time goes."""
    if not command:
        raise InputError("Give the command to run, such as: whyidle run -- python train.py")
    if allow is Allow.optimisation:
        raise InputError(
            "--auto never changes what the model sees. To try such fixes safely, use whyidle tune."
        )
    if allow and not auto:
        raise InputError("--allow goes with --auto.")
    if trace and light:
        raise InputError("--light profiles no steps, so there would be no trace. Leave it out.")
    if auto and apply:
        raise InputError("--auto chooses its own fixes. Leave out --apply, or --auto.")
    from whyidle.fixes import setup as setups

    setup = setups.load(apply) if apply else None
    for name, value in setup.flags.items() if setup else ():
        if not any(f"{{{name}}}" in argument for argument in command):
            output.say(f"{name}={value} is not applied: the command has no {{{name}}}")
    if setup and (own := setup.own_terms):
        setups.plan_of(setup)  # It refuses if the source has changed.
        changed = [*own.flags, *dict.fromkeys(f"{n.at.file}:{n.at.line}" for n in own.edits)]
        output.say(
            f"applying {' '.join(setup.labels)} through {', '.join(changed)}; no file changes"
        )
    allowed = (allow or Allow.exact).value if auto else None
    raise typer.Exit(watch(command, steps, light, save, outputs or [], True, setup, allowed, trace))


def watch(
    command: list[str],
    steps: int | None,
    light: bool,
    save: Path | None,
    outputs: list[Path],
    on_stderr: bool,
    setup: "Setup | None" = None,
    auto: "Risk | None" = None,
    trace: Path | None = None,
) -> int:
    """Run, report, and give the job's exit code, whatever goes wrong after it has ended."""
    require_linux("run")
    from whyidle import api
    from whyidle.fixes import setup as setups
    from whyidle.model.secrets import command_line

    if save is not None:
        output.prepare_folder(save)
    output.check_outputs(outputs, tunes=bool(auto))
    if trace is not None:
        output.check_writable(trace)
    online = saved = None
    if auto:
        from whyidle.tune.online.session import OnlineSession
        from whyidle.tune.saving import SavedTuning

        online, saved = OnlineSession(auto, output.say), SavedTuning(save) if save else None
    exit_codes: list[int] = []
    try:
        recording = api.record(
            command, steps, light, setup, output.say, _show_early, exit_codes.append, online
        )
        if save is not None:
            output.save_recording(recording, save)
        if trace is not None:
            output.save_trace(recording, trace)
        report, get_detail = api.diagnose_in_detail(recording)
        if online:
            report, kept = online.result(report)
            if saved and (kept.fixes or not saved.had_result):
                output.write_whole(saved.ready() / setups.FILE_NAME, setups.encode(kept))
            if kept.fixes:
                applied = ["whyidle", "run", "--apply", str(save), "--", *command]
                by_hand = f"make the change for {' '.join(kept.labels)}, or keep --auto"
                report.next = command_line(applied) if saved else by_hand
            output.tell_of_patch(report, outputs)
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
    with contextlib.suppress(SystemExit):
        output.show(report, on_stderr=True)
