import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.cli import output
from whyidle.collect.system import require_linux
from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.collect.sensors import Sensors

LINE_EVERY_S = 5


def attach(
    pid: Annotated[
        str, typer.Argument(metavar="PID", help="The job's process, or its launcher's.")
    ],
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="How long to sample.")] = 20,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the recording in this folder.")
    ] = None,
    outputs: output.Outputs = None,
) -> None:
    """Diagnose a running job, without restarting or pausing it."""
    require_linux("attach")
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from whyidle import api

    if not (pid.isascii() and pid.isdigit()):
        raise InputError(f"{pid!r} is no process id. nvidia-smi and ps list them.")
    if save is not None:
        output.prepare_folder(save)
    output.check_outputs(outputs or [])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console, said_at_s = Console(stderr=True), seconds - 1 + LINE_EVERY_S
    with Live(console=console, transient=True, auto_refresh=False) as view:

        def on_tick(left_s: float, sensors: "Sensors") -> None:
            nonlocal said_at_s
            if left_s <= said_at_s - (1 if console.is_terminal else LINE_EVERY_S):
                said_at_s, text = left_s, _status(left_s, sensors)
                if console.is_terminal:
                    view.update(Text(text), refresh=True)
                else:
                    output.say(text)

        recording = api.attach(int(pid), seconds, on_tick)
    if save is not None:
        output.save_recording(recording, save)
    report, get_detail = api.diagnose_in_detail(recording)
    output.write(report, outputs or [], get_detail)
    output.show(report, on_stderr=False)


def _status(left_s: float, sensors: "Sensors") -> str:
    facts = [f"sampling, {left_s:.0f} s left"]
    if (cores := sensors.host.recent_cores()) is not None:
        facts.append(f"{cores:.1f} of {sensors.host.usable_cores:g} cores")
    facts += [f"GPU {index} {busy}%" for index, busy in sensors.gpus.latest().items() if busy >= 0]
    return " · ".join(facts)
