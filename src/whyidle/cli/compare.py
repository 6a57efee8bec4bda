import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.cli import output, sandbox_options
from whyidle.collect.system import require_linux
from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.model.comparison import Comparison

FORMS = (
    "Give two saved runs, as in: whyidle compare before after. Or give a command, as in: "
    "whyidle compare --since HEAD -- python train.py"
)


def compare(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND... | BEFORE AFTER",
            help="The job as you run it; or two saved runs, traces or folders of them.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="REV", help="Compare your working tree with this git revision."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="'COMMAND'", help="Compare with this other command.")
    ] = None,
    fail_slower: Annotated[
        str | None,
        typer.Option(metavar="5%", help="Exit 1 if it is shown to be slower, by more than this."),
    ] = None,
    fail_different: Annotated[
        bool, typer.Option("--fail-different", help="Exit 1 if the results differ.")
    ] = False,
    budget: sandbox_options.Budget = "3m",
    unprotected: sandbox_options.Unprotected = False,
    allow_host: sandbox_options.AllowHost = None,
    outputs: output.Outputs = None,
) -> None:
    """Show whether an edit is faster, and whether it still computes the same."""
    from whyidle import api, readers

    limit = None if fail_slower is None else _share(fail_slower)
    if since is None and against is None:
        if words is None or len(words) != 2:
            raise InputError(FORMS)
        if fail_different:
            raise InputError("Saved runs hold no results. Use --since or --against.")
        before, after = map(Path, words)
        output.check_outputs(outputs or [], readers.files_in([before, after]))
        result = api.compare(before, after, output.say)
    else:
        require_linux("compare with a command")
        from whyidle.compare import live

        if not words or (since is not None and against is not None):
            raise InputError("Give --since or --against, and then -- and the command.")
        if since is not None and unprotected:
            raise InputError("--since needs the sandbox for the old files. Use --against instead.")
        output.check_outputs(outputs or [])
        earlier = _words(against or "") if since is None else since
        budget_s, hosts = sandbox_options.seconds(budget), sandbox_options.endpoints(allow_host)
        result = live.compare(words, earlier, budget_s, unprotected, hosts, output.say)
    output.write(result, outputs or [])
    output.show(result, on_stderr=False)
    _apply_gates(result, limit, fail_different)


def _apply_gates(result: "Comparison", limit: float | None, fail_different: bool) -> None:
    if fail_different and result.results == "different":
        output.say("the results differ")
        raise typer.Exit(1)
    if limit is not None and result.outcome == "slower" and (result.speedup or 1) < 1 - limit:
        fall = 1 - (result.speedup or 1)
        output.say(f"throughput fell by {fall:.0%}, and the limit is {limit:.0%}")
        raise typer.Exit(1)
    if limit is not None and result.interval is None:
        raise InputError("--fail-slower cannot judge these two.")
    if fail_different and result.results is None:
        raise InputError("--fail-different cannot judge these two.")


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--against takes one quoted command: {str(error).lower()}.") from error
    if not words:
        raise InputError("--against takes a command, such as 'python old.py'.")
    return words


def _share(text: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,2}(?:\.\d*)?)\s*(%?)\s*", text)
    # A bare 0.05 might mean 5% or a twentieth of 1%.
    if match is None or (not match[2] and 0 < float(match[1]) < 1):
        raise InputError(f"--fail-slower takes a percentage such as 5%, not {text!r}.")
    return float(match[1]) / 100
