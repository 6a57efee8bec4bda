"""The further starts that a difference, or coarse rounding, calls for."""

import contextlib
import functools
import math
from collections.abc import Callable

from whyidle.compare import results
from whyidle.compare.speed import Round
from whyidle.compare.starts import FULL_PRECISION, NEW, OLD, Start
from whyidle.compare.turns import Turns
from whyidle.model.comparison import Learning
from whyidle.tune.failure import JobError, OutOfTimeError
from whyidle.tune.learning import train_plain
from whyidle.tune.losses import standard_error
from whyidle.tune.stretches import Stretch

# Of the time that is left.
REPEAT_SHARE, FULL_PRECISION_SHARE = 0.4, 0.25
OTHER_DATA = ("batches", "size", "order", "draws")


class Rechecks:
    def __init__(self, turns: Turns) -> None:
        self.learning: Learning | None = None
        self._turns, self._runner = turns, turns.runner
        self._repeat: Start | None = None

    @functools.cached_property
    def found(self) -> results.Agreement:
        return _agreement(self._turns.rounds[0])

    def run(self) -> None:
        if not (self._turns.rounds and self._turns.speed.steady_pairs):
            return
        pair, later = self._turns.rounds[0], [old for old, _ in self._turns.rounds[1:]]
        if difference := self.found.difference:
            self._repeat = self._repeated(pair[0], difference.step, later)
            self.found = _agreement(pair, self._repeat)
        if self.found.results == "close" and self.found.has_low_precision:
            # A job may need 16 bits, for its memory or its kernels.
            with contextlib.suppress(JobError, OutOfTimeError):
                self._compare_in_full_precision(pair[0])
            self._runner.close()
        self._time_startup_again()
        difference = self.found.difference
        if difference and difference.what in OTHER_DATA and "old" in self._turns.diagnoses:
            with contextlib.suppress(JobError, OutOfTimeError):
                self._compare_learning()

    def _follow(self, start: Start, earlier: Start, goes_on: Callable[[], bool]) -> Start:
        """Take an earlier start's turns in a new one, so that both are read at the same steps."""
        for turn in earlier.turns:
            if not goes_on():
                break
            start.run_to(turn.last_step)
        self._runner.close()
        return start

    def _repeated(self, old: Start, until_step: int, others: list[Start]) -> Start:
        """Run the old version once more, since it may differ as much from itself."""
        runner, longest = self._runner, max(others, key=lambda each: each.steps, default=None)
        if longest and longest.steps >= min(until_step + 1, old.steps):
            return longest
        self._turns.say("starting the old version again, to see whether it repeats itself")
        until_s = runner.elapsed_s + REPEAT_SHARE * runner.left_s
        repeat = Start(runner, old.setup)

        def goes_on() -> bool:
            # If it differs from itself, its spread is taken over all the steps.
            is_needed = repeat.steps <= until_step or _agreement((old, repeat)).difference
            return bool(is_needed) and runner.elapsed_s <= until_s

        return self._follow(repeat, old, goes_on)

    def _compare_in_full_precision(self, first: Start) -> None:
        runner = self._runner
        self._turns.say("running both in 32 bits, since their rounding could hide a fault")
        old = Start(runner, OLD.plus(FULL_PRECISION))
        until_s = runner.elapsed_s + FULL_PRECISION_SHARE * (runner.left_s - 2 * old.startup_s)
        self._follow(old, first, lambda: not old.has_low_precision and runner.elapsed_s < until_s)
        if old.has_low_precision:  # Its 16 bits could not be held off.
            return
        new = self._follow(Start(runner, NEW.plus(FULL_PRECISION)), old, lambda: True)
        coarse, found = self.found, _agreement((old, new))
        if found.difference:
            self.found = found  # It stands if there is no time for the repeat.
            found = _agreement((old, new), self._repeated(old, found.difference.step, []))
        self.found = found if found.difference else coarse
        if not (found.difference or found.repeats is False or found.has_low_precision):
            coarse.full_precision_steps = found.steps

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
        turns = self._turns
        gain = turns.speed.steady_gain().speedup
        plan = functools.partial(Stretch, self._runner, turns.diagnoses["old"], 1, gain, False)
        plain, _ = train_plain(plan, max(turns.ratio, 1), turns.say)
        run = plain.train(NEW, turns.ratio) if plain and plain.repeat(can_branch=False) else None
        if plain and run and (found := plain.losses_with(run)):
            *before, after = found
            # Two or three runs understate the range, and here no other recipe is there to try.
            spread = max(before) - min(before)
            if not run.held.facts.is_set_aside:  # Each run's loss is then of other examples.
                spread += 2 * standard_error(run.held.losses)
            keeps_up = plain.keeps_up(*before, after - spread)
            loss = after if after < math.inf else None
            self.learning = Learning(before, loss, plain.stretch.steps, keeps_up)


def _agreement(pair: Round, repeat: Start | None = None) -> results.Agreement:
    """Return the earliest difference on any rank or, without one, the least agreement."""
    (old, new), found = pair, []
    for rank in sorted(old.ranks.keys() & new.ranks.keys()):
        again = repeat.ranks.get(rank) if repeat else None
        found.append(each := results.agreement(old.ranks[rank], new.ranks[rank], again))
        if each.difference:
            each.difference.rank = rank
    return min(
        found,
        key=lambda n: (n.difference.step if n.difference else math.inf, n.results != "close"),
        default=results.Agreement(None, 0),
    )
