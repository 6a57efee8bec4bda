from typing import Annotated

import typer

from whyidle.cli import output


def check(
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The interpreter to check; otherwise the active one."),
    ] = None,
    outputs: output.Outputs = None,
) -> None:
    """Say whether PyTorch, TensorFlow and JAX can use the GPU."""
    from whyidle import api

    output.check_outputs(outputs or [])
    checkup = api.check(python, output.say)
    output.write(checkup, outputs or [])
    output.show(checkup, on_stderr=False)
    raise typer.Exit(0 if checkup.verdict == "healthy" else 1)
