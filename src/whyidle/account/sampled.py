"""Estimates, from stack samples, the time that no hook timed."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from whyidle.account.apportion import Amounts
from whyidle.account.result import LineWeights
from whyidle.account.steps import SPAN_CAUSES, StepTimes, in_steps
from whyidle.account.track import Track, sum_by
from whyidle.model.cause import Cause
from whyidle.model.columns import Floats, Mask
from whyidle.model.recording import Run, Samples

FEWEST_CLOSE_SAMPLES = 30
FEWEST_HITS = 3
# A sparse sample that waited less than Python's switch interval got the GIL only because some
# later line let go of it. It shows that line, not the one that was running when it was due.
DISPLACED_NS = (400_000, 5_000_000)


class Evidence(NamedTuple):
    """For one step, ready to be apportioned."""

    timed: Amounts  # By hooks and stack samples, in steps that were not profiled.
    profiled: Amounts  # By the window, less what `timed` holds already.
    lines: dict[Cause, LineWeights]


class Sampled:
    """Ordinary steps and stalled ones are estimated apart: each group's length is known.

    An `extent` says, for each sample, how far it counts as the thing asked about, from 0 to 1.
    """

    def __init__(self, run: Run, times: StepTimes) -> None:
        self.samples = samples = run.samples
        self._run, self._times, self.steady = run, times, times.steady
        # A sample's weight reaches back from its time, and a call that holds the GIL delays it.
        middle_ns = samples.at_ns - np.minimum(samples.weight_ns // 2, 200_000)
        spans = run.spans.take(~np.isin(run.spans.cause, (Cause.INPUT, Cause.GC)))
        in_span = Track.covering(spans.start_ns, spans.end_ns).at(middle_ns) == 1
        steady = in_steps(run.steps, times.steady, middle_ns) & ~in_span
        stalled = in_steps(run.steps, times.stalled, middle_ns)
        self.in_loader = steady & (samples.timed == 1)
        self._stalled = steady & (samples.timed != 1) & stalled
        self._ordinary = steady & (samples.timed != 1) & ~stalled
        self._close = self._ordinary & (samples.close == 1)
        steps = int(times.steady.sum())
        self._ordinary_ns = int(times.own_ns[times.steady & ~times.stalled].sum()) / steps
        self.in_stalls_ns = int(times.own_ns[times.stalled].sum()) / steps
        self.span_ns = float(times.total_ns[times.steady].mean())
        self.hooked_ns = {c: float(ns[times.steady].mean()) for c, ns in times.hooked_ns.items()}
        self.stalled_share = int(times.stalled.sum()) / steps
        host_ns = run.steps.end_ns - run.steps.start_ns
        self.ordinary_step_ns = float(host_ns[times.steady & ~times.stalled].mean())

    def _share(self, pool: Mask, extent: Floats, margins: float = 0) -> float:
        """Less that many standard errors."""
        weights = self.samples.weight_ns[pool].astype(np.float64)
        if not weights.sum():
            return 0
        share = float((weights * extent[pool]).sum() / weights.sum())
        count = weights.sum() ** 2 / (weights**2).sum()
        return max(share - margins * math.sqrt(max(share * (1 - share), 1 / count) / count), 0)

    def surely_ordinary_ns(self, extent: Floats) -> float:
        """Per step, over the whole run. It sees drift that the first steps did not show."""
        delay_ns = self.samples.delay_ns
        in_place = (delay_ns < DISPLACED_NS[0]) | (delay_ns > DISPLACED_NS[1])
        sparse = self._ordinary & ~self._close
        return self._ordinary_ns * self._share(sparse, extent * in_place, margins=2)

    def ordinary_bounds_ns(self, extent: Floats) -> tuple[float, float]:
        if self._close.sum() < FEWEST_CLOSE_SAMPLES:
            return 0, math.inf
        least, most = (self._share(self._close, extent, margins) for margins in (2, -2))
        return self._ordinary_ns * least, self._ordinary_ns * most

    def ordinary_ns(self, extent: Floats) -> float:
        pool = self._close if self._close.sum() >= FEWEST_CLOSE_SAMPLES else self._ordinary
        seen = extent[pool].sum() >= FEWEST_HITS
        early_ns = self._ordinary_ns * self._share(pool, extent) if seen else 0
        return max(early_ns, self.surely_ordinary_ns(extent))

    def stalled_ns(self, extent: Floats, fewest_hits: int = 1) -> float:
        if extent[self._stalled].sum() < fewest_hits:
            return 0
        return self.in_stalls_ns * self._share(self._stalled, extent)

    def lines(self, extent: Floats) -> LineWeights:
        """Nanoseconds per step, by stack."""
        close = extent[self._close].sum() >= FEWEST_CLOSE_SAMPLES / 3
        lines: Counter[int] = Counter()
        for pool, amount_ns in (
            (self._close if close else self._ordinary, self.ordinary_ns(extent)),
            (self._stalled, self.stalled_ns(extent)),
        ):
            lines.update(self.spread(pool, extent, amount_ns))
        return dict(lines)

    def spread(self, pool: Mask, extent: Floats, amount_ns: float) -> LineWeights:
        rows = pool & (extent > 0)
        weights = self.samples.weight_ns[rows] * extent[rows]
        if not amount_ns or not weights.sum():
            return {}
        stacks, group = np.unique(self.samples.stack[rows], return_inverse=True)
        totals = np.bincount(group, weights) * amount_ns / weights.sum()
        return dict(zip(stacks.tolist(), totals.tolist(), strict=True))

    def hook_lines(self) -> dict[Cause, LineWeights]:
        """The lines of the time that hooks measured."""
        run, steady = self._run, self._times.steady
        spans = run.spans.take(in_steps(run.steps, steady, run.spans.end_ns))
        pool = fairest(self.samples, self.in_loader)
        lines = {
            Cause.INPUT: self.spread(pool, np.ones(len(self.samples)), self.hooked_ns[Cause.INPUT])
        }
        for cause in (*SPAN_CAUSES, Cause.GC):
            own = spans.take(spans.cause == cause)
            totals_ns = sum_by(own.stack, own.own_ns)
            lines[cause] = {stack: ns / steady.sum() for stack, ns in totals_ns.items()}
        return lines


def fairest(samples: Samples, chosen: Mask) -> Mask:
    """The close ones among the chosen, unless the trouble only began after those were taken."""
    close = samples.close == 1
    if (chosen & close).sum() < FEWEST_CLOSE_SAMPLES / 3:
        return chosen
    later = (~close).sum() >= FEWEST_CLOSE_SAMPLES and chosen[~close].mean() > 2 * chosen[
        close
    ].mean()
    return chosen if later else chosen & close
