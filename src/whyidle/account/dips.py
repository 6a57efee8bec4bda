"""Whether a GPU's utilisation swings, and what the job was doing in the dips."""

from dataclasses import dataclass

import numpy as np

from whyidle.account.result import Account
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import Ints
from whyidle.model.recording import Run
from whyidle.model.sensors import GpuSamples

FEWEST_READINGS = 8
FEWEST_DIPS = 2
LEAST_DEPTH_PERCENT = 20
# A reading tells of the time before it: from a sixth of a second to a whole one, by product.
READING_LAG_NS = 400_000_000
LEAST_OVERLAP = 0.2
SHORT_BATCH = 0.6

_ACTIVITIES = {
    Cause.EVALUATION: "evaluation",
    Cause.ROLLOUT: "collecting experience",
    Cause.CHECKPOINT: "saves",
    Cause.COMPILE: "compiling",
    Cause.GC: "garbage collection",
    Cause.LOGGING: "logging",
    Cause.INPUT: "waits for input",
}


@dataclass
class Swing:
    low_percent: int
    high_percent: int
    coincides: dict[str, float]  # Shares of the dips, largest first.
    dips: GpuSamples
    causes: list[str | None]  # One for each of those readings.


def swing_of(samples: GpuSamples, accounts: list[Account]) -> Swing | None:
    samples = samples.take(samples.utilization_percent >= 0)
    percent = samples.utilization_percent
    if len(percent) < FEWEST_READINGS:
        return None
    high = float(np.quantile(percent, 0.85))
    dips = (percent < 0.6 * high) & (percent <= high - LEAST_DEPTH_PERCENT)
    if dips.sum() < max(FEWEST_DIPS, 0.02 * len(percent)):
        return None
    overlaps = {}
    for name, (starts_ns, ends_ns) in (_activities(accounts[0]) if accounts else {}).items():
        track = Track.constant(0).paint(starts_ns, ends_ns, 1)
        before_ns = track.holds(1).between(samples.at_ns - READING_LAG_NS, samples.at_ns)
        overlap = np.maximum(before_ns / READING_LAG_NS, LEAST_OVERLAP * track.at(samples.at_ns))
        # What goes on all the time coincides with everything.
        if overlap[dips].mean() > 2 * overlap[~dips].mean():
            overlaps[name] = overlap[dips]
    shares: dict[str, float] = {}
    open_dips = np.ones(int(dips.sum()), dtype=bool)
    causes = np.full(len(open_dips), None)
    for name, overlap in overlaps.items():
        if (explained := open_dips & (overlap >= LEAST_OVERLAP)).any():
            shares[name] = round(float(explained.mean()), 2)
            open_dips &= ~explained
            causes[explained] = name
    ranked = dict(sorted(shares.items(), key=lambda item: -item[1]))
    return Swing(
        int(np.median(percent[dips])), round(high), ranked, samples.take(dips), causes.tolist()
    )


def _activities(account: Account) -> dict[str, tuple[Ints, Ints]]:
    """The more particular ones first, since a dip goes to the first that it coincides with."""
    if account.process.run is not None:
        return _from_hooks(account.process.run)
    if account.profile.track is None:
        return {}
    starts_ns, ends_ns, causes = account.profile.track.pieces(*account.profile.judged_ns)
    return {name: (starts_ns[causes == c], ends_ns[causes == c]) for c, name in _ACTIVITIES.items()}


def _from_hooks(run: Run) -> dict[str, tuple[Ints, Ints]]:
    steps, found = run.steps, {}
    for cause, name in _ACTIVITIES.items():
        if cause != Cause.INPUT:
            spans = run.spans.take(run.spans.cause == cause)
            found[name] = (spans.start_ns, spans.end_ns)
    lengths_ns = steps.end_ns - steps.start_ns
    starting = steps.take(
        np.isin(np.arange(len(steps)), np.searchsorted(steps.end_ns, run.epoch_starts_ns))
    )
    waiting = steps.take(steps.input_ns > lengths_ns / 2)
    sizes = steps.positions if (steps.positions > 0).any() else steps.samples
    usual = np.quantile(sizes[sizes > 0], 0.75) if (sizes > 0).any() else 0
    short = steps.take((sizes > 0) & (sizes < SHORT_BATCH * usual))
    for name, chosen in (
        ("epoch starts", starting),
        ("waits for input", waiting),
        ("short batches", short),
    ):
        found[name] = (chosen.start_ns, chosen.end_ns)
    return found
