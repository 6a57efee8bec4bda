"""One tuning from start to end, saved after every trial."""

import functools
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from whyidle.account import accounts_of
from whyidle.model.detail import Detail
from whyidle.model.errors import InputError
from whyidle.model.setup import Setup
from whyidle.model.tuning import Trial, Tuning
from whyidle.rules.detail import detail_of
from whyidle.rules.examine import examine
from whyidle.tune.result import tuning_of, winning_setup
from whyidle.tune.runner import Failure, OutOfTimeError, Runner
from whyidle.tune.search import Request, Search, UnrunnableError
from whyidle.tune.workspace import Workspace, open_workspace

_REFUSALS = ("Permission denied", "Read-only file system")


class Outcome(NamedTuple):
    tuning: Tuning
    setup: Setup
    get_detail: Callable[[], Detail | None]


def tune(
    command: Sequence[str],
    request: Request,
    budget_s: float,
    unprotected: bool,
    say: Callable[[str], None],
    on_result: Callable[[Outcome, Trial | None], None],
) -> Outcome:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with open_workspace(unprotected) as workspace:
        say(f"protection: {workspace.description}")
        runner, notes = Runner(command, workspace, budget_s), []

        def announce(text: str) -> None:
            minutes, seconds = divmod(int(runner.elapsed_s), 60)
            say(f"{minutes}:{seconds:02} {text}")

        @functools.cache
        def get_detail() -> Detail | None:
            first = search.examined[0]
            recording = first.diagnosis.recording
            return detail_of(recording, examine(recording, accounts_of(recording)), first.report)

        def outcome(notes: list[str]) -> Outcome:
            tuning = tuning_of(search, workspace.description, notes)
            return Outcome(tuning, winning_setup(search), get_detail)

        def keep(trial: Trial | None) -> None:
            on_result(outcome([]), trial)

        search = Search(runner, request, announce, keep)
        try:
            search.run()
        except OutOfTimeError:
            notes.append("The budget ended before everything was tried. Give a larger --budget.")
        except KeyboardInterrupt:
            notes.append("The tuning was interrupted before everything was tried.")
        except UnrunnableError as error:
            if not search.trials:
                raise _unrunnable(error.failure, workspace, say) from error
            notes.append(f"The tuning ended early, when a run that had worked failed: {error}.")
        if not search.examined:
            raise InputError(f"The job had not yet been diagnosed. {notes[0]}")
        return outcome(notes)


def _unrunnable(failure: Failure, workspace: Workspace, say: Callable[[str], None]) -> InputError:
    for line in failure.last_output:
        say(f"| {line}")
    message = (
        f"The command cannot be tuned, even with no fix applied: {failure.reason.rstrip('.')}."
    )
    refused = any(word in line for word in _REFUSALS for line in failure.last_output)
    if refused and workspace.protection.divert:
        message += (
            " The protection may have refused that write: point it into this folder, or work in a"
            " copy and pass --unprotected."
        )
    return InputError(message)
