"""Finds the learning rate at which other batches learn as well, after the same samples."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from whyidle.model.plan import Setup
from whyidle.tune import losses, recipe_checks
from whyidle.tune.examination import Baseline, Entry, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.losses import Training
from whyidle.tune.plain_runs import PlainRuns
from whyidle.tune.runner import Runner
from whyidle.tune.stretches import Stretch

# The rate is multiplied by the ratio of the batches to one of these powers.
EXPONENTS = (1, 0.5, 0)
FEWEST_UPDATES = 24
ARMS_FOR_A_SERIES = 7
MOST_OF_A_RUN = 0.8
UNSEEN = "its loss could not be compared"
NO_TIME = "the budget had no room to compare its loss"
FEW_UPDATES = "it would leave the run too few updates"


class _Result(NamedTuple):
    plain: list[float]
    loss: float
    later_excess: float
    run: Training

    @property
    def projected(self) -> float:
        return self.loss + self.later_excess


class Learning:
    """One for a whole tuning, so that the plain job's runs are made only once."""

    def __init__(
        self, runner: Runner, examined: list[Examination], say: Callable[[str], None]
    ) -> None:
        self.plain: PlainRuns | None = None
        self.plain_loss: float | None = None
        self._runner, self._examined, self._say = runner, examined, say
        self._obstacle: str | None = None  # Why there are no plain runs.
        self._exponent: float | None = None  # That did best last time.
        self._exponent_that_kept_up = 0.0
        self._can_scale = True

    def prepare(self, baseline: Baseline, entries: list[Entry]) -> None:
        """Choose the stretch for a choice among these trials, and train the plain job for it."""
        while baseline.risk == "optimisation" and baseline.parent:
            baseline = baseline.parent
        examined = next(each for each in self._examined if each.baseline is baseline)
        is_resized = self._ratio_of(entries[-1]) != 1
        arms = min(2 * len(entries) + 1, ARMS_FOR_A_SERIES) if is_resized else 2
        gain = max(statistics.median(each.ratio for each in entries), 1)
        can_branch = all(each.is_switched for each in entries)
        if not self.plain and self._obstacle != UNSEEN:
            plan = functools.partial(Stretch, self._runner, examined, arms, gain, can_branch)
            self.plain, self._obstacle = train_plain(plan, self._ratio_of(entries[0]), self._say)

    def _ratio_of(self, entry: Entry) -> float:
        """Return the samples in one of its updates, over the plain job's."""
        terms, fixes = self._runner.terms, entry.setup.fixes
        if "batch_size" in fixes and terms.own_batch_size and "max_tokens" not in fixes:
            passes = int(fixes.get("accumulation") or terms.passes)
            return int(fixes["batch_size"]) * passes / (terms.own_batch_size * terms.passes)
        own = max(run.per_step("samples") or 0 for _, run in entry.screening)
        ratio = own / (self._examined[0].diagnosis.per_step("samples") or math.inf) or 1
        return round(ratio) if abs(round(ratio) - ratio) < 0.1 * ratio else ratio

    def _recipe(self, entry: Entry, exponent: float) -> Setup:
        ratio = self._ratio_of(entry)
        # With flags that are tied together, the user has given the whole recipe.
        if len(entry.change.flags) > 1 or ratio == entry.setup.update_ratio:
            return entry.setup
        fixes = {name: value for name, value in entry.setup.fixes.items() if name != "lr_scale"}
        scale = {"lr_scale": f"{ratio**exponent:.3g}"} if exponent else {}
        return replace(entry.setup, fixes=fixes | scale, update_ratio=ratio)

    def judge(self, entry: Entry) -> None:
        """Give a trial its best rate, and note whether it then learns as well."""
        if entry.is_judged or entry.is_out:
            return
        entry.is_judged, plain = True, self.plain
        entry.trial.loss = entry.trial.plain_loss = None  # Those were the baseline's.
        if plain is None or not plain.repeat(entry.is_switched):
            entry.note_learning(self._obstacle or UNSEEN)
            return
        if reason := _too_short(plain.stretch, self._ratio_of(entry)):
            entry.note_learning(reason)
            return
        tried: dict[float, _Result] = {}
        reason = NO_TIME
        for exponent in self._exponents(entry):
            best = min(tried, key=lambda each: tried[each].projected, default=exponent)
            is_past_a_worse = any((n - best) * (exponent - n) > 0 for n in tried)
            if is_past_a_worse or (exponent and not self._can_scale):
                continue
            # A smaller batch is likelier to keep up than another rate, so it keeps its time.
            runs = 4 if tried and entry.has_smaller_size else 2
            if not plain.stretch.has_time_for(runs, self._gain_of(entry, plain.stretch)):
                break
            reason, run = UNSEEN, self._train(entry, exponent, plain)
            if run and (found := plain.losses_with(run)):
                excess = 0 if plain.branches else plain.later_excess(run)
                tried[exponent] = result = _Result(found[:-1], found[-1], excess, run)
                if plain.keeps_up(*result.plain, result.projected):
                    self._exponent_that_kept_up = exponent
                    break
        if not tried:
            entry.note_learning(reason)
            return
        self._exponent = min(tried, key=lambda each: tried[each].projected)
        entry.adopt(self._recipe(entry, self._exponent))
        result = tried[self._exponent]
        entry.training = result.run
        self._note_losses(entry, result, plain.keeps_up(*result.plain, result.projected))

    def confirm(self, entry: Entry) -> None:
        """Train a recipe from the start once more, since it was chosen among several."""
        plain = self.plain
        is_past_branching = plain and plain.branches and not plain.is_at_later_point
        if is_past_branching and entry.is_below_one_that_kept_up and not entry.is_judged:
            entry.is_judged = True
            entry.adopt(self._recipe(entry, self._exponent_that_kept_up))
        self.judge(entry)
        if plain is None or entry.is_confirmed or entry.learns_less or entry.is_out:
            return
        stretch, ratio, run = plain.stretch, self._ratio_of(entry), entry.training
        if plain.branches or stretch.has_time_for(1, self._gain_of(entry, stretch)):
            self._say(f"training with {' '.join(entry.change.labels)} from the start")
            run = stretch.from_start(entry.setup, ratio, repeat=1)
            found = losses.final_losses(plain.from_start, run) if run else None
            if run and found:
                self._weigh(
                    entry, _Result(found[:-1], found[-1], plain.later_excess(run), run), plain
                )
            else:
                entry.note_learning(UNSEEN)
        entry.is_confirmed, entry.from_start = True, run
        if run and not entry.learns_less:
            entry.half_recipe = recipe_checks.fault(entry, ratio, stretch, plain.from_start[0], run)

    def _weigh(self, entry: Entry, again: _Result, plain: PlainRuns) -> None:
        """Judge a recipe by its first run and this second one, from the start."""
        if plain.branches:
            # A rate that is low for its batch flatters a short branch, as a decay would.
            scale = float(entry.setup.fixes.get("lr_scale", 1))
            may_lag = scale > 0.99 * self._ratio_of(entry) ** self._neutral_exponent
            keeps_up = again.projected <= plain.most_loss_at_first(again.plain[0], may_lag)
            if not keeps_up or entry.training is None:
                self._note_losses(entry, again, keeps_up)
        elif entry.training and entry.trial.loss is not None:
            excess = (again.later_excess + plain.later_excess(entry.training)) / 2
            both = again._replace(loss=(again.loss + entry.trial.loss) / 2, later_excess=excess)
            self._note_losses(entry, both, plain.keeps_up(*both.plain, both.projected))

    def _gain_of(self, entry: Entry, stretch: Stretch) -> float:
        return self._ratio_of(entry) * stretch.examined.rhythm.step_s / entry.step_s

    @property
    def _neutral_exponent(self) -> float:
        """The power that keeps the noise of the updates as it was."""
        return 1 if self._examined[0].run.settings.optimizer == "SGD" else 0.5

    def _exponents(self, entry: Entry) -> list[float]:
        """Return the powers to try, the likeliest first."""
        if self._recipe(entry, 1) is entry.setup:
            return [0]
        likeliest = self._neutral_exponent if self._exponent is None else self._exponent
        return sorted(EXPONENTS, key=lambda each: abs(each - likeliest))

    def _train(self, entry: Entry, exponent: float, plain: PlainRuns) -> Training | None:
        setup = self._recipe(entry, exponent)
        added = [each for each in setup.labels if each not in entry.trial.against]
        self._say(f"training with {' '.join(added)}")
        try:
            run = plain.train(setup, self._ratio_of(entry))
        except JobError:
            if exponent:  # A job may end itself when its loss diverges.
                return None
            raise
        if run and "lr_scale" in run.trained.obstacles:
            self._can_scale = False
            return None
        return run

    def _note_losses(self, entry: Entry, result: _Result, keeps_up: bool) -> None:
        assert self.plain is not None
        trial, plain, own = entry.trial, result.plain, result.loss
        self.plain_loss = trial.plain_loss = statistics.fmean(plain)
        trial.loss, trial.run_share = own if own < math.inf else None, self.plain.stretch.run_share
        worse = f"loss {own:.4g} against {self.plain_loss:.4g}" if trial.loss else "it diverges"
        worse += ", and falling more slowly" * (own <= max(plain))
        entry.note_learning(None if keeps_up else worse)


def train_plain(
    plan: Callable[[], Stretch], ratio: float, say: Callable[[str], None]
) -> tuple[PlainRuns | None, str | None]:
    """Train the job as it is, to compare with batches `ratio` times as large. Or say why not."""
    for _ in range(2):  # A job that ends early has shown its length, for another plan.
        stretch = plan()
        if reason := _too_short(stretch, ratio):
            return None, reason
        say(f"training the job as it is for up to {stretch.steps:,} steps, for its loss")
        if run := stretch.from_start(stretch.examined.baseline.setup, 1, 0, is_first=True):
            return (PlainRuns(stretch, run), None) if len(run.held.losses) else (None, UNSEEN)
    return None, UNSEEN


def _too_short(stretch: Stretch, ratio: float) -> str | None:
    if stretch.compared_steps / ratio >= FEWEST_UPDATES:
        return None
    return FEW_UPDATES if (stretch.run_share or 0) > MOST_OF_A_RUN else NO_TIME
