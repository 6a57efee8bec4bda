import re
from pathlib import Path
from typing import Annotated

import typer

from whyidle.cli import output
from whyidle.model.errors import InputError


def compare(
    before: Annotated[Path, typer.Argument(help="A saved run, a trace, or a folder.")],
    after: Annotated[Path, typer.Argument(help="The same, after the change.")],
    fail_slower: Annotated[
        str | None,
        typer.Option(
            metavar="25%", help="Exit 1 if AFTER is shown to be slower by more than this."
        ),
    ] = None,
    outputs: output.Outputs = None,
) -> None:
    """Compare the speed of two saved runs or traces, cause by cause."""
    from whyidle import api, readers

    limit = None if fail_slower is None else _share(fail_slower)
    output.check_outputs(outputs or [], readers.files_in([before, after]))
    result = api.compare(before, after, output.say)
    output.write(result, outputs or [])
    output.show(result, on_stderr=False)
    if limit is None:
        return
    if result.speedup is None:
        raise InputError("--fail-slower cannot judge these two.")
    if result.outcome == "slower" and result.speedup < 1 - limit:
        output.say(f"throughput fell by {1 - result.speedup:.0%}, and the limit is {limit:.0%}")
        raise typer.Exit(1)


def _share(text: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,2}(?:\.\d*)?)\s*(%?)\s*", text)
    # A bare 0.05 might mean 5% or a twentieth of 1%.
    if match is None or (not match[2] and 0 < float(match[1]) < 1):
        raise InputError(f"--fail-slower takes a percentage such as 25%, not {text!r}.")
    return float(match[1]) / 100
