import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from whyidle.cli import output
from whyidle.cli.run import watch
from whyidle.cli.tune import tune
from whyidle.model.errors import InputError

SCRIPT = Path(__file__).parents[1] / "demo" / "train.py"
BUDGET = "90s"
MOST_WORKERS = 4


def demo(
    fixed: Annotated[bool, typer.Option("--fixed", help="Run it with its fault fixed.")] = False,
    prove: Annotated[
        bool, typer.Option("--tune", help="Then try a fix, and prove its gain.")
    ] = False,
    outputs: output.Outputs = None,
) -> None:
    """Diagnose a small training script, on the GPU if there is one."""
    if importlib.util.find_spec("torch") is None:
        raise InputError("The demo trains with PyTorch. Install it here first: pip install torch")
    output.say(f"running {SCRIPT}")
    command = [sys.executable, str(SCRIPT), *(["--cache"] if fixed else [])]
    if fixed and prove:
        raise InputError("With --fixed there is nothing left to tune. Leave one of the two out.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # It leaves a core for the loader's workers.
    code = watch(command, None, False, None, [] if prove else outputs or [], on_stderr=False)
    if prove and not code:
        print()
        output.say("now as whyidle tune does it, with that advice")
        workers = f"workers={min(max(len(os.sched_getaffinity(0)), 2), MOST_WORKERS)}"
        # This script writes no file, so the demo also works where nothing can protect them.
        tune(
            [*command, "--epochs", "999"], BUDGET, only=[workers], unprotected=True, outputs=outputs
        )
    raise typer.Exit(code)
