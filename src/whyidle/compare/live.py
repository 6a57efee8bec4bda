"""One live comparison from start to end."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from whyidle.compare import git
from whyidle.compare.conclusion import conclude
from whyidle.compare.rechecks import Rechecks
from whyidle.compare.starts import Version, VersionLauncher, is_old
from whyidle.compare.turns import Turns
from whyidle.model.comparison import Comparison
from whyidle.model.errors import InputError
from whyidle.model.secrets import harmless_command
from whyidle.probe.protect.hosts import Endpoint
from whyidle.sandbox.workspace import open_workspace
from whyidle.tune.failure import HangError, JobError, OutOfTimeError
from whyidle.tune.runner import Runner
from whyidle.tune.session import end_as_on_interrupt, progress_line


def compare(
    command: Sequence[str],
    earlier: str | Sequence[str],
    budget_s: float,
    unprotected: bool,
    allowed_hosts: Sequence[Endpoint],
    say: Callable[[str], None],
) -> Comparison:
    """Compare a command with itself at an `earlier` git revision, or with another command."""
    end_as_on_interrupt()
    with contextlib.ExitStack() as cleanup:
        if isinstance(earlier, str):
            folder, commit = git.find_commit(earlier)
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="whyidle-")))
            name = earlier if commit.startswith(earlier) else f"{earlier} ({commit[:7]})"
            old = Version(name[:40], command, git.old_files(folder, commit, scratch))
            new = Version("working tree", command)
        else:
            names = telling_apart(earlier, command)
            old, new = Version(names[0], earlier), Version(names[1], command)
        workspace = cleanup.enter_context(open_workspace(allowed_hosts))
        if unprotected:
            workspace.protect_services_only()
        else:
            workspace.choose_method([*old.command, *command], old.revision and old.revision.folder)
        runner = Runner(VersionLauncher(old, new, workspace), budget_s)
        runner.least_patience_s = math.inf  # The budget ends a job that is only slow.
        cleanup.callback(runner.close)
        turns = Turns(runner, budget_s, lambda text: say(progress_line(runner, text)))
        rechecks, ending = Rechecks(turns), None
        try:
            turns.run()
            rechecks.run()
        except OutOfTimeError:
            ending = "The budget ended early. Give a larger --budget."
        except KeyboardInterrupt:
            ending = "The comparison was interrupted."
        except (JobError, HangError) as error:
            raise _failure(error, old if is_old(runner.setup) else new, say) from error
        runner.close()
        if not (turns.rounds and turns.speed.steady_pairs):
            raise InputError(f"No steps were timed. {ending or 'Let the job run for 30.'}")
        result = conclude(turns, rechecks.found, rechecks.learning, (old, new))
        result.notes += [*runner.notes, *filter(None, [ending])]
        return result


def _failure(
    error: JobError | HangError, version: Version, say: Callable[[str], None]
) -> InputError:
    for line in error.last_output if isinstance(error, JobError) else ():
        say(f"| {line}")
    return InputError(
        f"Nothing was compared, since {version.name} failed: {str(error).rstrip('.')}."
    )


def telling_apart(old: Sequence[str], new: Sequence[str]) -> tuple[str, str]:
    """Name two commands by the words in which they differ."""
    words = [harmless_command(list(each)) for each in (old, new)]
    begin = _common_length(*words)
    end = _common_length(*(each[begin:][::-1] for each in words))
    follows_flag = begin > 0 and words[0][begin - 1].startswith("-")
    parts = [each[begin - follows_flag : len(each) - end] for each in words]
    first, second = (" ".join(map(os.path.basename, each))[:40] for each in parts)
    return (first, second) if first and second and first != second else ("old", "new")


def _common_length(*lists: list[str]) -> int:
    differing = (n for n, row in enumerate(zip(*lists, strict=False)) if len(set(row)) > 1)
    return next(differing, min(map(len, lists)))
