import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from whyidle.cli import output
from whyidle.cli.run import watch
from whyidle.model.errors import InputError

SCRIPT = Path(__file__).parents[1] / "demo" / "train.py"


def demo(
    fixed: Annotated[bool, typer.Option("--fixed", help="Run it with its fault mended.")] = False,
    outputs: output.Outputs = None,
) -> None:
    """Diagnose a small training script, on the GPU if there is one."""
    if importlib.util.find_spec("torch") is None:
        raise InputError("The demo trains with PyTorch. Install it here first: pip install torch")
    output.say(f"running {SCRIPT}")
    command = [sys.executable, str(SCRIPT), *(["--cache"] if fixed else [])]
    raise typer.Exit(watch(command, None, False, None, outputs or [], on_stderr=False))
