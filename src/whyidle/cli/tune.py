from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.cli import output, sandbox_options
from whyidle.collect.system import require_linux
from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.model.plan import Setup
    from whyidle.model.tuning import Trial


class Allow(str, Enum):
    exact = "exact"
    numerics = "numerics"
    optimisation = "optimisation"


def tune(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The job, as you run it.")
    ] = None,
    budget: sandbox_options.Budget = "10m",
    allow: Annotated[
        Allow,
        typer.Option(
            help="What a fix may change. exact: nothing in the results. numerics: rounding and "
            "random draws. optimisation: also the batches, and so learning."
        ),
    ] = Allow.optimisation,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B,C",
            help="Try each value for {NAME}; A is the baseline. batch:lr=32:0.1,64:0.2 ties two.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="FIX=VALUE", help="Try this fix, whatever the findings."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep whyidle.toml and the report here.")
    ] = None,
    unprotected: sandbox_options.Unprotected = False,
    allow_host: sandbox_options.AllowHost = None,
    outputs: output.Outputs = None,
) -> None:
    """Try fixes on your command, and prove which make it faster."""
    require_linux("tune")
    from whyidle.fixes import setup as setups
    from whyidle.model.plan import Setup
    from whyidle.model.secrets import command_line
    from whyidle.reports.trials import trial_line
    from whyidle.tune import session
    from whyidle.tune.policy import Policy
    from whyidle.tune.saving import REPORT_NAME, SavedTuning

    if not command:
        raise InputError("Give the command to tune, such as: whyidle tune -- python train.py")
    policy = Policy(allow.value, _varied(vary or [], command), _named(only or [], allow))
    budget_s, hosts = sandbox_options.seconds(budget), sandbox_options.endpoints(allow_host)
    if save is not None:
        output.prepare_folder(save)
    saved = SavedTuning(save)
    output.check_outputs(outputs or [], tunes=True)

    said: list[str] = []

    def keep(outcome: session.Outcome, trial: "Trial | None" = None) -> None:
        tuning, setup, get_detail = outcome
        if trial is not None and trial_line(trial) not in said[-1:]:
            said.append(trial_line(trial))
            output.say("     " + said[-1])
        folder = saved.ready()
        file = folder / setups.FILE_NAME
        if tuning.best is not None:
            applied = ["--apply", str(file)] if setup.fixes or setup.own_terms else []
            filled = Setup(flags=setup.flags).fill(command)
            tuning.next = command_line(["whyidle", "run", *applied, "--", *filled])
        if tuning.best is not None or not saved.had_result:
            output.write_whole(file, setups.encode(setup))
        else:
            tuning.notes.append(f"{file} still holds the earlier tuning's result.")
        output.tell_of_patch(tuning, outputs or [])
        output.write(tuning, [folder / REPORT_NAME, *(outputs or [])], get_detail)

    outcome = session.tune(command, policy, budget_s, unprotected, hosts, output.say, keep)
    keep(outcome)
    earlier = f"; the earlier tuning is kept in {saved.earlier}" if saved.earlier else ""
    output.say(f"saved in {saved.folder}{earlier}")
    output.show(outcome.tuning, on_stderr=False)


def _varied(texts: list[str], command: list[str]) -> list[list[dict[str, str]]]:
    """Read each NAME=A,B, or NAME:NAME=A:A,B:B for flags that move together."""
    varied: list[list[dict[str, str]]] = []
    for text in texts:
        tied, _, listed = text.partition("=")
        names, seen = tied.split(":"), [name for each in varied for name in each[0]]
        rows = [
            *dict.fromkeys(
                tuple(n.strip() for n in row.split(":", len(names) - 1))
                for row in listed.split(",")
            )
        ]
        if len(rows) < 2 or len({*names, *seen}) < len(names) + len(seen):
            raise InputError(f"--vary takes each name once, with two or more values, not {text!r}.")
        if any(len(row) != len(names) for row in rows):
            raise InputError(
                f"--vary {tied} takes a value for each name, as in batch:lr=32:0.1,64:0.2."
            )
        for name in names:
            if not any(f"{{{name}}}" in argument for argument in command):
                raise InputError(f"--vary {name} has nowhere to go. Put {{{name}}} in the command.")
        varied.append([dict(zip(names, row, strict=True)) for row in rows])
    return varied


def _named(texts: list[str], allow: Allow) -> "list[Setup]":
    from whyidle.fixes import FIXES
    from whyidle.fixes.setup import parse_fix
    from whyidle.model.plan import Setup
    from whyidle.model.tuning import within

    fixes = list(map(parse_fix, texts))
    for name, _ in fixes:
        if name == "accumulation":
            raise InputError("tune tries less accumulation by itself, where it finds the setting.")
        if not within(FIXES[name].least_risk, allow.value):
            raise InputError(f"{name} needs --allow {FIXES[name].least_risk}.")
    return [Setup({name: value}) for name, value in fixes]
