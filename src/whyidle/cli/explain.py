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
    """Diagnose a saved run, a profiler trace or nvidia-smi's output."""
    from whyidle import jobs, readers

    output.check_outputs(outputs or [], readers.files_in(paths))
    report, get_detail = jobs.explain_in_detail(paths, output.say)
    output.write(report, outputs or [], get_detail)
    output.show(report, on_stderr=False)
