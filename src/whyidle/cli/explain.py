from pathlib import Path
from typing import Annotated

import typer

from whyidle.cli import output


def explain(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="A file, a folder, or - for stdin.")
    ],
    outputs: output.Outputs = None,
) -> None:
    """Diagnose a saved run or a PyTorch profiler trace."""
    from whyidle import api

    in_folders = [file for path in paths if path.is_dir() for file in path.glob("*.trace.json")]
    output.check_outputs(outputs or [], [*paths, *in_folders])
    report = api.explain(paths)
    output.write(report, outputs or [])
    output.show(report, on_stderr=False)
