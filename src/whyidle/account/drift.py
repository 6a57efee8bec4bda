"""Finds the lines whose cost grows as a run goes on."""

import math
from collections import Counter

import numpy as np

from whyidle.account.classify_stacks import classify_stacks
from whyidle.account.result import Drift
from whyidle.account.sampled import FEWEST_CLOSE_SAMPLES
from whyidle.account.steps import StepTimes, filled_in, in_steps, step_at
from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Floats, Ints
from whyidle.model.recording import Run
from whyidle.model.stacks import Stacks

PARTS, FEWEST_STEPS_IN_PART = 8, 5
SHORTEST_RUN_NS = 10**9  # Over less, one burst of other load looks like a trend.
LEAST_RISE, RISEN = 1.3, 1.2
# A busy neighbour can nearly halve the speed of Python, and slow arithmetic far less.
LEAST_RISE_OF_LINE = 2.5
LEAST_RISING_PARTS = 4
# One jump is a new phase, or another speed of the machine.
LARGEST_JUMP = 0.7
SAME_WORK = 1.15
FEWEST_SAMPLES = 12
LEAST_BUSY, MOST_BUSY = 0.2, 0.95  # The share of the time that the job had a core.


def drift_of(run: Run, times: StepTimes, stacks: Stacks) -> Drift | None:
    unpaused_ns = times.unpaused_ns[times.steady]
    if len(unpaused_ns) < PARTS * FEWEST_STEPS_IN_PART or unpaused_ns.sum() < SHORTEST_RUN_NS:
        return None
    drift = _drift(run, times, stacks, 1.0)
    if not (drift and drift.lines) and (scale := _without_load(run, times)) is not None:
        evened = _drift(run, times, stacks, scale)
        # A job that sleeps is off the CPU too, and its steps must not pass for its CPU time.
        if evened and sum(evened.lines.values()) > evened.last_share / 2 > 0:
            return evened
    return drift


def _without_load(run: Run, times: StepTimes) -> Floats | None:
    """For each step, what evens out the waits for a core that other processes caused."""
    samples = run.samples.take(run.samples.cpu_ns >= 0)
    edges_ns = np.append(run.steps.start_ns[:1], run.steps.end_ns)
    if len(samples) < FEWEST_SAMPLES:
        return None
    cpu_ns = np.diff(np.interp(edges_ns, samples.at_ns, np.cumsum(samples.cpu_ns)))
    busy = cpu_ns / np.diff(edges_ns).clip(1)
    usual = float(busy[times.steady].mean())
    return busy / usual if LEAST_BUSY < usual < MOST_BUSY else None


def _drift(run: Run, times: StepTimes, stacks: Stacks, scale: Floats | float) -> Drift | None:
    numbers = np.flatnonzero(times.steady)
    parts, steps = np.array_split(numbers, PARTS), run.steps
    total_ns, unpaused_ns = (
        np.multiply(scale, times.total_ns),
        np.multiply(scale, times.unpaused_ns),
    )
    pace_ns = _by_part(unpaused_ns, parts)
    for counts in (steps.samples, steps.positions, steps.backward_passes):
        work = _by_part(filled_in(counts, steps.counted == 1), parts)
        if work[-2:].mean() > SAME_WORK * work[:2].mean():
            return None
    if not rises(pace_ns) or pace_ns[-2:].min() < LEAST_RISE * pace_ns[0]:
        return None
    last_ns = float(np.median(total_ns[parts[-1][len(parts[-1]) // 2 :]]))
    drift = Drift(float(pace_ns[0]), max(last_ns, float(pace_ns[-1])), len(numbers), {})
    # One part if it has samples enough: by the second, a growing line may take most of a step.
    early_parts = 1 if len(_sampled_closely(run, parts[0])) else 2
    early_ns = float(pace_ns[:early_parts].mean())
    risen_ns = RISEN * pace_ns[:2].mean()
    risen = [parts[n] for n in range(2, PARTS) if pace_ns[n] >= risen_ns]
    later = _sampled_closely(run, np.concatenate(risen or parts[-1:]))
    later = later if len(later) else np.concatenate(parts[-3:])
    (early, early_count), (late, late_count) = (
        _shares(run, n, stacks) for n in (np.concatenate(parts[:early_parts]), later)
    )
    if not (early and late):
        return drift
    late_ns = float(_by_part(unpaused_ns, [later])[0])
    grown = {
        site: share
        for site, share in late.items()
        if _has_grown(early.get(site, 0), early_count, share, late_count)
    }
    rest = 1 - sum(grown.values())
    before_ns = sum(early.get(site, 0) for site in grown) * early_ns
    grown_ns = (1 - rest) * late_ns - before_ns
    if grown_ns >= max((late_ns - early_ns) / 2, (LEAST_RISE_OF_LINE - 1) * before_ns):
        # The other lines cost what they did, unless the samples show them to cost more.
        rest_ns = max(
            rest * late_ns,
            min((1 - sum(early.get(n, 0) for n in grown)) * early_ns, drift.first_ns),
        )
        drift.lines, drift.last_share = grown, 1 - rest_ns / drift.last_ns
        steady_ns = float(times.total_ns[times.steady].mean())
        drift.share = max(float(pace_ns.mean() - rest_ns) / steady_ns, 0)
        drift.cause = _cause(run, times, max(grown, key=grown.__getitem__), stacks)
    return drift


def _has_grown(before: float, early_count: int, share: float, count: int) -> bool:
    """Against the other lines, since a slower machine slows them all, and beyond chance."""
    variance = before * (1 - before) / early_count + share * (1 - share) / count
    least = share - math.sqrt(max(variance, 0)) - 0.03
    return least * (1 - before) > LEAST_RISE * before * (1 - least)


def _cause(run: Run, times: StepTimes, site: int, stacks: Stacks) -> Cause | None:
    on_the_line = np.array([stacks.site(each) == site for each in run.samples.stack.tolist()])
    if (run.samples.timed[on_the_line] == 1).mean() > 0.5:  # A hook has timed it.
        return max(times.hooked_ns, key=lambda each: times.hooked_ns[each][times.steady].sum())
    if site in stacks.all_nodes(run.training_stacks):
        return None
    purpose = classify_stacks(stacks, run.training_stacks, run.feeding_stacks)[site]
    return Cause.PYTHON if purpose == ABSENT else Cause(purpose)


def rises(values: Floats) -> bool:
    jumps, rise = np.diff(values), values[-1] - values.min()
    if rise <= 0 or values[-2:].max() < 0.9 * values.max():
        return False
    is_spread = np.count_nonzero(jumps > rise / 30) >= LEAST_RISING_PARTS
    return bool(is_spread and jumps.max() <= LARGEST_JUMP * rise)


def _by_part(values: Floats | Ints, parts: list[Ints]) -> Floats:
    """Means, since the cost may come only every few steps, but without the rarest stalls."""
    return np.array([np.minimum(values[n], np.quantile(values[n], 0.98)).mean() for n in parts])


def _sampled_closely(run: Run, numbers: Ints) -> Ints:
    """Those of these steps. The probe takes a burst of samples when the pace has fallen."""
    steps = step_at(run.steps, run.samples.at_ns[run.samples.close == 1])
    steps = steps[np.isin(steps, numbers)]
    return np.unique(steps) if len(steps) >= FEWEST_CLOSE_SAMPLES else steps[:0]


def _shares(run: Run, numbers: Ints, stacks: Stacks) -> tuple[dict[int, float], int]:
    """By line, and from how many samples."""
    chosen = np.isin(np.arange(len(run.steps)), numbers)
    samples = run.samples.take(in_steps(run.steps, chosen, run.samples.at_ns))
    if (samples.close == 1).sum() >= FEWEST_CLOSE_SAMPLES:
        samples = samples.take(samples.close == 1)
    if len(samples) < FEWEST_SAMPLES or not samples.weight_ns.sum():
        return {}, 0
    totals: Counter[int] = Counter()
    for stack, ns in sum_by(samples.stack, samples.weight_ns).items():
        totals[stacks.site(stack)] += int(ns)
    return {site: ns / int(samples.weight_ns.sum()) for site, ns in totals.items()}, len(samples)
