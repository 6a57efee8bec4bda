"""One live comparison from start to end."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from whyidle.compare import git, results
from whyidle.compare.conclusion import conclude
from whyidle.compare.starts import NEW, OLD, Start, Version, VersionLauncher
from whyidle.compare.turns import Turns
from whyidle.model.comparison import Comparison, Learning
from whyidle.model.errors import InputError
from whyidle.model.secrets import harmless_command
from whyidle.probe.protect.hosts import Endpoint
from whyidle.sandbox.workspace import open_workspace
from whyidle.tune.failure import HangError, JobError, OutOfTimeError
from whyidle.tune.losses import standard_error
from whyidle.tune.plain_runs import PlainRuns
from whyidle.tune.runner import CrowdedError, Runner
from whyidle.tune.session import end_as_on_interrupt, progress_line
from whyidle.tune.stretches import Stretch

REPEAT_SHARE = 0.4  # Of the time that is left.
FEWEST_LEARNING_STEPS = 24
OTHER_DATA = ("batches", "size", "order", "draws")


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
        checks, ending = Checks(turns), None
        try:
            turns.run()
            checks.run()
        except OutOfTimeError:
            ending = "The budget ended early. Give a larger --budget."
        except KeyboardInterrupt:
            ending = "The comparison was interrupted."
        except (JobError, HangError) as error:
            raise _failure(error, old if runner.setup.flags == OLD.flags else new, say) from error
        runner.close()
        if not (turns.rounds and turns.speed.steady_pairs):
            raise InputError(f"No steps were timed. {ending or 'Let the job run for 30.'}")
        result = conclude(turns, checks.agreement(), checks.learning, (old, new))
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


class Checks:
    """The further starts that a difference calls for."""

    def __init__(self, turns: Turns) -> None:
        self.learning: Learning | None = None
        self._turns, self._runner = turns, turns.runner
        self._repeat: Start | None = None

    def agreement(self) -> results.Agreement:
        """Return the earliest difference on any rank or, without one, the least agreement."""
        old, new = self._turns.rounds[0]
        repeat = self._repeat.ranks if self._repeat else {}
        found = []
        for rank in sorted(old.ranks.keys() & new.ranks.keys()):
            found.append(
                each := results.agreement(old.ranks[rank], new.ranks[rank], repeat.get(rank))
            )
            if each.difference:
                each.difference.rank = rank
        return min(
            found,
            key=lambda n: (n.difference.step if n.difference else math.inf, n.results != "close"),
            default=results.Agreement(None, 0),
        )

    def run(self) -> None:
        if not (self._turns.rounds and self._turns.speed.steady_pairs):
            return
        if difference := self.agreement().difference:
            self._repeat_old(difference.step)
        self._time_startup_again()
        found = self.agreement()
        if (
            found.difference
            and found.difference.what in OTHER_DATA
            and "old" in self._turns.diagnoses
        ):
            with contextlib.suppress(JobError, CrowdedError, OutOfTimeError):
                self._compare_learning()

    def _repeat_old(self, until_step: int) -> None:
        """Run the old version once more, since it may differ as much from itself."""
        (old, *later), runner = [each for each, _ in self._turns.rounds], self._runner
        self._repeat = max(later, key=lambda each: each.steps, default=None)
        if self._repeat and self._repeat.steps >= min(until_step + 1, old.steps):
            return
        self._turns.say("starting the old version again, to see whether it repeats itself")
        until_s = runner.elapsed_s + REPEAT_SHARE * runner.left_s
        repeat = self._repeat = Start(runner, OLD)
        for turn in old.turns:
            if repeat.steps > until_step:
                if results.agreement(old.ranks[0], repeat.ranks[0]).results != "different":
                    break
                until_step = old.steps  # Its spread is then taken over all the steps.
            if runner.elapsed_s > until_s:
                break
            repeat.take_turn(turn.totals.calls)
        runner.close()

    def _time_startup_again(self) -> None:
        """The first start of anything may have read its libraries from a cold disk."""
        rounds = self._turns.rounds
        quicker, slower = sorted(rounds[0], key=lambda each: each.startup_s)
        is_far = slower.startup_s > 1.3 * quicker.startup_s + 1
        if len(rounds) == 1 and is_far and self._runner.left_s > 1.5 * slower.startup_s:
            self._turns.say("timing the slower start-up again")
            again = (
                self._repeat
                if self._repeat and slower.setup is OLD
                else Start(self._runner, slower.setup)
            )
            slower.startup_s = min(slower.startup_s, again.startup_s)
            self._runner.close()

    def _compare_learning(self) -> None:
        turns, first = self._turns, None
        gain = turns.speed.steady_gain().speedup
        for _ in range(2):  # A job that ends early has shown its length, for another plan.
            stretch = Stretch(self._runner, turns.diagnoses["old"], 1, gain, can_branch=False)
            if stretch.steps / max(turns.ratio, 1) < FEWEST_LEARNING_STEPS:
                return
            turns.say(f"training each for up to {stretch.steps:,} steps, to compare their losses")
            if first := stretch.from_start(OLD, 1, 0, is_first=True):
                break
        plain = PlainRuns(stretch, first) if first else None
        run = plain.train(NEW, turns.ratio) if plain and plain.repeat(can_branch=False) else None
        if plain and run and (found := plain.losses_with(run)):
            *before, after = found
            # Two or three runs understate the range, and here no other recipe is there to try.
            spread = max(before) - min(before)
            if not run.held.facts.is_set_aside:  # Each run's loss is then of other examples.
                spread += 2 * standard_error(run.held.losses)
            keeps_up = plain.keeps_up(*before, after - spread)
            self.learning = Learning(
                before, after if after < math.inf else None, stretch.steps, keeps_up
            )
