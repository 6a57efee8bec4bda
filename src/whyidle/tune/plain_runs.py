"""The plain job's stretches of training, which every recipe's loss is compared with."""

import math
import statistics

from whyidle.model.plan import Setup
from whyidle.tune import losses
from whyidle.tune.losses import Training
from whyidle.tune.stretches import Stretch

# At the run's end. A gap grows as the run goes on, so a part of the run gets that part of this.
SAME_LOSS_SHARE, LEAST_PART = 0.01, 0.25
SAME_PROGRESS_SHARE = 0.1
# In a long run, a recipe that keeps up later on may lag at first by this share of the run.
MOST_LAG_SHARE = 0.02
MOST_DOUBLINGS = 2  # Of the samples, over which a trend is carried on.
CHEAP_RUNS = 12  # With time for this many, a third run is made, which tells the noise better.


class PlainRuns:
    def __init__(self, stretch: Stretch, first: Training) -> None:
        self.stretch, self.from_start = stretch, [first]
        self.branches: list[Training] = []
        self._setup = stretch.examined.baseline.setup

    @property
    def compared_with(self) -> Training:
        return (self.branches or self.from_start)[0]

    @property
    def is_at_later_point(self) -> bool:
        runner, latest = self.stretch.runner, [self.from_start[0], *self.branches][-1]
        return latest.held.start == runner.start_number

    def repeat(self, can_branch: bool) -> bool:
        """Make the runs that are still needed to tell the noise, and return whether it could."""
        stretch, runs = self.stretch, self.from_start
        if stretch.branch_steps and can_branch:
            return self._reach_later_point()
        stretch.branch_steps, self.branches = 0, []
        while len(runs) < 2 or (len(runs) < 3 and stretch.has_time_for(CHEAP_RUNS, 1)):
            if not (run := stretch.from_start(self._setup, 1, len(runs))):
                return False
            runs.append(run)
        return True

    def _reach_later_point(self) -> bool:
        stretch = self.stretch
        if not self.is_at_later_point:
            run = stretch.from_start(self._setup, 1, 0) if stretch.has_time_for(4, 1) else None
            if run is None:
                return False
            self.from_start, self.branches = [run], []
        while (repeat := len(self.branches)) < 2:
            if not (run := stretch.branch(self._setup, 1, repeat, is_first=not repeat)):
                return False
            self.branches.append(run)
        return True

    def train(self, setup: Setup, ratio: float) -> Training | None:
        """Train with a recipe, from where these runs began."""
        if not self.stretch.branch_steps:
            return self.stretch.from_start(setup, ratio, 0)
        return self.stretch.branch(setup, ratio, 0, False) if self._reach_later_point() else None

    def losses_with(self, run: Training) -> list[float] | None:
        """Return the plain runs' losses, and last that of a run from `train`."""
        if not self.branches:
            return losses.final_losses(self.from_start, run)
        means = (float(each.held.losses.mean()) for each in (*self.branches, run))
        return [each if math.isfinite(each) else math.inf for each in means]

    def later_excess(self, run: Training) -> float:
        """Return the loss that a run from the start is likely to fall behind by, after the stretch.

        A rate that is too high leads at first, and is overtaken.
        """
        doublings = min(math.log2(self.stretch.run_steps / self.stretch.steps), MOST_DOUBLINGS)
        return losses.widening(self.from_start, run) * doublings

    @property
    def _allowed_share(self) -> float:
        return SAME_LOSS_SHARE * max(self.stretch.run_share or 0, LEAST_PART)

    def keeps_up(self, *found: float) -> bool:
        """Whether the last loss is within the range of those before it, the plain job's."""
        *plain, own = found
        allowance = self._allowed_share * abs(max(plain))
        if self.branches:  # A short branch may learn less than that in all.
            learnt = float(self.from_start[0].held.losses.mean()) - statistics.fmean(plain)
            allowance = min(allowance, max(SAME_PROGRESS_SHARE * learnt, 0))
        return own <= max(plain) + allowance < math.inf

    def most_loss_at_first(self, plain_loss: float, may_lag: bool) -> float:
        """Return the loss that a recipe may have after a stretch from the start of a long run."""
        later = [float(each.held.losses.mean()) for each in self.branches]
        lag = min(MOST_LAG_SHARE * self.stretch.run_steps / self.stretch.steps, 0.5) * may_lag
        excused = losses.learnt_in_last(self.from_start[0], lag) + max(later) - min(later)
        return plain_loss + self._allowed_share * abs(plain_loss) + excused
