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
from whyidle.probe.protect.hosts import Endpoint
from whyidle.sandbox.workspace import open_workspace
from whyidle.tune.failure import HangError, JobError, OutOfTimeError, refusals_in
from whyidle.tune.policy import Policy
from whyidle.tune.result import tuning_of, winning_setup
from whyidle.tune.runner import Runner
from whyidle.tune.sandboxed import SandboxLauncher
from whyidle.tune.search import Search
from whyidle.tune.tally import Tally


class Outcome(NamedTuple):
    tuning: Tuning
    setup: Setup
    get_detail: Callable[[], Detail | None]


def end_as_on_interrupt() -> None:
    """Have a termination or a closed terminal clean up and report, as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def progress_line(runner: Runner, text: str) -> str:
    minutes, seconds = divmod(int(runner.elapsed_s), 60)
    return f"{minutes}:{seconds:02} {text}"


def tune(
    command: Sequence[str],
    policy: Policy,
    budget_s: float,
    unprotected: bool,
    allowed_hosts: Sequence[Endpoint],
    say: Callable[[str], None],
    on_result: Callable[[Outcome, Trial | None], None],
) -> Outcome:
    end_as_on_interrupt()
    with open_workspace(allowed_hosts) as workspace:
        if unprotected:
            workspace.protect_services_only()
        else:
            workspace.choose_method(command)
        runner, notes = Runner(SandboxLauncher(command, workspace), budget_s), []

        doing = ["starting"]

        def announce(text: str) -> None:
            doing.append(text)
            say(progress_line(runner, text))

        @functools.cache
        def get_detail() -> Detail | None:
            first = tally.examined[0]
            return detail_of(first.recording, examine(first.recording), first.report)

        def outcome(notes: list[str], is_final: bool = False) -> Outcome:
            tuning = tuning_of(search, workspace.description, [*runner.notes, *notes], is_final)
            return Outcome(tuning, winning_setup(search), get_detail)

        tally = Tally(runner, announce, lambda trial: on_result(outcome([]), trial))
        search, hang = Search(tally, policy), None
        try:
            search.run()
        except OutOfTimeError:
            notes.append(f"The budget ended while {doing[-1]}. Give a larger --budget.")
            if not tally.examined and (refused := refusals_in(workspace.incidents())):
                notes[0] += " Or the job is waiting: whyidle's protection {}. {}.".format(*refused)
        except KeyboardInterrupt:
            notes.append(f"The tuning was interrupted while {doing[-1]}, so more may be gained.")
        except HangError as error:
            if not tally.examined:
                raise InputError(f"{error} {error.advice}") from error
            hang = error
            notes.append(f"The tuning ended there, and blames no fix. {error.advice}")
        except JobError as error:
            if not tally.trials:
                raise _unrunnable(error, say) from error
            notes.append(f"The tuning ended early, when a run that had worked failed: {error}.")
        finally:
            runner.close()
        search.withdraw_what_gave_up()
        if not tally.examined:
            raise InputError(f"The job had not yet been diagnosed. {notes[0]}")
        final = outcome(notes, is_final=not notes)
        if hang:
            final.tuning.summary = f"{hang} {final.tuning.summary}"
        return final


def _unrunnable(failure: JobError, say: Callable[[str], None]) -> InputError:
    for line in failure.last_output:
        say(f"| {line}")
    if failure.is_ours:
        return InputError(f"The command cannot be tuned: {failure.reason}.")
    return InputError(
        f"The command cannot be tuned, even with no fix applied: {failure.reason.rstrip('.')}."
    )
