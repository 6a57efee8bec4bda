"""Finds the learning rate at which other batches learn as well, after the same samples."""

import math
import statistics
from collections.abc import Callable

from msgspec.structs import replace

from whyidle.model.plan import Setup
from whyidle.tune import losses, recipe_checks
from whyidle.tune.examination import Baseline, Entry, Examination
from whyidle.tune.failure import JobError
from whyidle.tune.losses import Training
from whyidle.tune.runner import Runner
from whyidle.tune.stretches import Stretch

# The rate is multiplied by the ratio of the batches to one of these powers.
EXPONENTS = (1, 0.5, 0)
SAME_LOSS_SHARE, SAME_PROGRESS_SHARE = 0.005, 0.1
FEWEST_UPDATES = 24
# In a long run, a recipe that keeps up later on may lag at first by this share of the run.
MOST_LAG_SHARE = 0.02
ARMS_FOR_A_SERIES = 7
UNSEEN = "its loss could not be compared"
NO_TIME = "the budget had no room to compare its loss"
FEW_UPDATES = "it would leave the run too few updates"


class Learning:
    """One for a whole tuning, so that the plain job's runs are made only once."""

    def __init__(
        self, runner: Runner, examined: list[Examination], say: Callable[[str], None]
    ) -> None:
        self.stretch: Stretch | None = None
        self.plain: list[Training] = []  # From the start.
        self.plain_loss: float | None = None
        self._runner, self._examined, self._say = runner, examined, say
        self._branches: list[Training] = []
        self._exponent: float | None = None  # That did best last time.
        self._can_scale = True

    @property
    def compared_with(self) -> Training:
        return (self._branches or self.plain)[0]

    def plan(self, baseline: Baseline, entries: list[Entry]) -> Stretch:
        """Choose the stretch, once, for a choice among these trials."""
        if self.stretch is None or not self.plain:
            while baseline.risk == "optimisation" and baseline.parent:
                baseline = baseline.parent
            examined = next(each for each in self._examined if each.baseline is baseline)
            is_resized = self._ratio_of(entries[-1]) != 1
            arms = min(2 * len(entries) + 1, ARMS_FOR_A_SERIES) if is_resized else 2
            gain = max(statistics.median(each.ratio for each in entries), 1)
            can_branch = all(each.is_switched for each in entries)
            self.stretch = Stretch.planned(self._runner, examined, arms, gain, can_branch)
        return self.stretch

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

    def judge(self, entry: Entry) -> bool:
        """Give a trial its best rate, and return whether it then learns as well."""
        if entry.is_judged or entry.is_out:
            return entry.learns_less is None and not entry.is_out
        assert self.stretch is not None
        entry.is_judged, ratio = True, self._ratio_of(entry)
        if not self._has_plain_runs(entry):
            return self._conclude(entry, NO_TIME if self.stretch.steps < FEWEST_UPDATES else UNSEEN)
        if self.stretch.steps / ratio < FEWEST_UPDATES:
            is_whole = (self.stretch.run_share or 0) > 0.8
            return self._conclude(entry, FEW_UPDATES if is_whole else NO_TIME)
        tried: dict[float, tuple[list[float], Training]] = {}
        reason = NO_TIME
        for exponent in self._exponents(entry):
            best = min(tried, key=lambda each: tried[each][0][-1], default=exponent)
            is_past_a_worse = any((n - best) * (exponent - n) > 0 for n in tried)
            if is_past_a_worse or (exponent and not self._can_scale):
                continue
            if not self.stretch.has_time_for(2, self._gain_of(entry)):
                break
            reason = UNSEEN
            if result := self._try(entry, exponent):
                tried[exponent] = result
                if self._keeps_up(*result[0]):
                    break
        if not tried:
            return self._conclude(entry, reason)
        self._exponent = min(tried, key=lambda each: tried[each][0][-1])
        entry.adopt(self._recipe(entry, self._exponent))
        (*plain, own), entry.training = tried[self._exponent]
        return self._compare(entry, plain, own)

    def confirm(self, entry: Entry) -> bool:
        """Train a recipe from the start once more, since it was chosen among several."""
        stretch = self.stretch
        assert stretch is not None
        if (
            stretch.branches
            and self._exponent is not None
            and not (entry.is_judged or self._can_branch())
        ):
            # A larger batch has kept up, and the later point is gone.
            entry.is_judged = True
            entry.adopt(self._recipe(entry, self._exponent))
        if not self.judge(entry) or entry.is_confirmed:
            return entry.learns_less is None and not entry.is_out
        entry.is_confirmed, ratio = True, self._ratio_of(entry)
        run = None if stretch.branches else entry.training
        if stretch.has_time_for(1, self._gain_of(entry)) or run is None:
            self._say(f"training with {' '.join(entry.change.labels)} from the start")
            run = stretch.from_start(entry.setup, ratio, repeat=1)
            found = run and losses.final_losses(self.plain, run)
            if not (run and found):
                return self._conclude(entry, UNSEEN)
            *plain, own = found
            if stretch.branches:
                lag = min(MOST_LAG_SHARE * stretch.run_steps / stretch.steps, 0.5)
                later = [float(each.held.losses.mean()) for each in self._branches]
                # A rate that is low for its batch flatters a short branch, as a decay would.
                scale = float(entry.setup.fixes.get("lr_scale", 1))
                lag *= scale > 0.99 * ratio**self._neutral_exponent
                excused = losses.learnt_in_last(self.plain[0], lag) + max(later) - min(later)
                if own - excused > max(plain) + SAME_LOSS_SHARE * abs(max(plain)):
                    return self._compare(entry, plain, own)
            elif not self._compare(entry, plain, statistics.fmean([own, entry.trial.loss or own])):
                return False
        entry.trial.learns_as_well = True
        entry.half_recipe = recipe_checks.fault(entry, ratio, stretch, self.plain[0], run)
        return True

    def _gain_of(self, entry: Entry) -> float:
        assert self.stretch is not None
        return self._ratio_of(entry) * self.stretch.examined.rhythm.step_s / entry.step_s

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

    def _has_plain_runs(self, entry: Entry) -> bool:
        for _ in range(2):  # A job that ends early has shown its length, for another plan.
            stretch = self.stretch
            assert stretch is not None
            if self.plain or stretch.steps < FEWEST_UPDATES:
                break
            self._say(f"training the job as it is for {stretch.steps:,} steps, to compare losses")
            if run := stretch.from_start(stretch.examined.baseline.setup, 1, 0):
                self.plain = [run]
                stretch.branches &= run.trained.facts.rewound
            else:
                self.plan(stretch.examined.baseline, [entry])
        stretch = self.stretch
        if not (stretch and self.plain and len(self.plain[0].held.losses)):
            return False
        if stretch.branches and entry.is_switched:
            return self._reach_later_point()
        stretch.branches, self._branches = False, []
        # A third run tells the noise better, where it is cheap.
        while len(self.plain) < 2 or (len(self.plain) < 3 and stretch.has_time_for(12, 1)):
            if not (run := stretch.from_start(stretch.examined.baseline.setup, 1, len(self.plain))):
                return False
            self.plain.append(run)
        return True

    def _can_branch(self) -> bool:
        job, latest = self._runner.job, [*self.plain[:1], *self._branches][-1]
        return bool(job and not job.is_over and latest.held.start == self._runner.starts)

    def _reach_later_point(self) -> bool:
        assert self.stretch is not None
        stretch, setup = self.stretch, self.stretch.examined.baseline.setup
        if not self._can_branch():
            run = stretch.from_start(setup, 1, 0) if stretch.has_time_for(4, 1) else None
            if run is None:
                return False
            self.plain, self._branches = [run], []
        while (repeat := len(self._branches)) < 2:
            if not (run := stretch.branch(setup, 1, repeat, is_first=not repeat)):
                return False
            self._branches.append(run)
        return True

    def _try(self, entry: Entry, exponent: float) -> tuple[list[float], Training] | None:
        """Return the plain runs' losses and then the recipe's, with its run."""
        assert self.stretch is not None
        setup, ratio = self._recipe(entry, exponent), self._ratio_of(entry)
        added = [each for each in setup.labels if each not in entry.trial.against]
        self._say(f"training with {' '.join(added)}")
        try:
            if not self.stretch.branches:
                run = self.stretch.from_start(setup, ratio, 0)
            else:
                run = (
                    self.stretch.branch(setup, ratio, 0, False)
                    if self._reach_later_point()
                    else None
                )
        except JobError:
            if exponent:  # A job may end itself when its loss diverges.
                return None
            raise
        if run is None:
            return None
        if "lr_scale" in run.trained.obstacles:
            self._can_scale = False
            return None
        if self.stretch.branches:
            means = (float(each.held.losses.mean()) for each in (*self._branches, run))
            return [each if math.isfinite(each) else math.inf for each in means], run
        found = losses.final_losses(self.plain, run)
        return (found, run) if found else None

    def _keeps_up(self, *found: float) -> bool:
        """Whether the last loss is within the range of those before it, the plain job's."""
        *plain, own = found
        allowance = SAME_LOSS_SHARE * abs(max(plain))
        if self._branches:  # A short branch may learn less than that in all.
            learnt = float(self.plain[0].held.losses.mean()) - statistics.fmean(plain)
            allowance = min(allowance, max(SAME_PROGRESS_SHARE * learnt, 0))
        return own <= max(plain) + allowance < math.inf

    def _compare(self, entry: Entry, plain: list[float], own: float) -> bool:
        assert self.stretch is not None
        trial, self.plain_loss = entry.trial, statistics.fmean(plain)
        trial.plain_loss, trial.run_share = self.plain_loss, self.stretch.run_share
        trial.loss = own if own < math.inf else None
        if self._keeps_up(*plain, own):
            return self._conclude(entry, None)
        if trial.loss is None:
            return self._conclude(entry, "its loss diverges")
        return self._conclude(entry, f"loss {own:.4g} against {self.plain_loss:.4g}")

    def _conclude(self, entry: Entry, learns_less: str | None) -> bool:
        entry.learns_less, entry.trial.learns_as_well = learns_less, learns_less is None
        return learns_less is None
