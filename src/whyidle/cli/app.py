"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import gc
import sys
from typing import Annotated

import typer

from whyidle.cli import attach, check, compare, demo, explain, rules, run, tune
from whyidle.model import VERSION
from whyidle.model.errors import InputError

# Reading makes many small objects and few cycles, so the usual 700 only costs time.
COLLECTION_THRESHOLD = 200_000

app = typer.Typer(
    help="Find out why your GPU is idle while you train, with no change to the training code.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"whyidle {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command(context_settings={"allow_interspersed_args": False})(tune.tune)
app.command()(attach.attach)
app.command()(explain.explain)
app.command()(compare.compare)
app.command()(check.check)
app.command()(rules.rules)
app.command()(demo.demo)


def main() -> None:
    gc.set_threshold(COLLECTION_THRESHOLD)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="whyidle")
    except InputError as error:
        from whyidle.cli.output import say

        say(str(error))
        sys.exit(2)
