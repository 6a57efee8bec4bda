"""One tuning from start to end, saved after every trial."""

import functools
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from whyidle.diagnose.detail import detail_of
from whyidle.diagnose.examine import examine
from whyidle.model.detail import Detail
from whyidle.model.errors import InputError
from whyidle.model.plan import Setup
from whyidle.model.tuning import Trial, Tuning
from whyidle.sandbox.workspace import open_workspace
from whyidle.tune.result import tuning_of, winning_setup
from whyidle.tune.runner import Failure, OutOfTimeError, Runner
from whyidle.tune.search import Request, Search, UnrunnableError


class Outcome(NamedTuple):
    tuning: Tuning
    setup: Setup
    get_detail: Callable[[], Detail | None]


def tune(
    command: Sequence[str],
    request: Request,
    budget_s: float,
    unprotected: bool,
    allowed_hosts: Sequence[str],
    say: Callable[[str], None],
    on_result: Callable[[Outcome, Trial | None], None],
) -> Outcome:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with open_workspace(allowed_hosts) as workspace:
        if not unprotected:
            workspace.choose_method(command)
        say(f"protection: {workspace.description}")
        runner, notes = Runner(command, workspace, budget_s), []

        doing = ["starting"]

        def announce(text: str) -> None:
            doing.append(text)
            minutes, seconds = divmod(int(runner.elapsed_s), 60)
            say(f"{minutes}:{seconds:02} {text}")

        @functools.cache
        def get_detail() -> Detail | None:
            first = search.examined[0]
            recording = first.diagnosis.recording
            return detail_of(recording, examine(recording), first.report)

        def outcome(notes: list[str]) -> Outcome:
            tuning = tuning_of(search, workspace.description, [*runner.notes, *notes])
            return Outcome(tuning, winning_setup(search), get_detail)

        def keep(trial: Trial | None) -> None:
            on_result(outcome([]), trial)

        search = Search(runner, request, announce, keep)
        try:
            search.run()
        except OutOfTimeError:
            ending = f"ended while {doing[-1]}"
            if runner.left_s > 0:
                ending = f"is too short to prove more, at {runner.run_s:.0f} s a run"
            notes.append(f"The budget {ending}. Give a larger --budget.")
        except KeyboardInterrupt:
            notes.append(f"The tuning was interrupted while {doing[-1]}, so more may be gained.")
        except UnrunnableError as error:
            if not search.trials:
                raise _unrunnable(error.failure, say) from error
            notes.append(f"The tuning ended early, when a run that had worked failed: {error}.")
        if not search.examined:
            raise InputError(f"The job had not yet been diagnosed. {notes[0]}")
        return outcome(notes)


def _unrunnable(failure: Failure, say: Callable[[str], None]) -> InputError:
    for line in failure.last_output:
        say(f"| {line}")
    if failure.is_ours:
        return InputError(f"The command cannot be tuned: {failure.reason}.")
    return InputError(
        f"The command cannot be tuned, even with no fix applied: {failure.reason.rstrip('.')}."
    )
