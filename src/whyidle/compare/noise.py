"""How far saved runs may differ by chance, from what they show of their machine."""

import math
import statistics

import numpy as np

from whyidle.diagnose.examine import Examined
from whyidle.tune.proof import BETWEEN_PROCESSES, student_quantile

BLOCKS, FEWEST_BLOCK_STEPS = 16, 4
UNSEEN_SPREAD = 0.1  # Of steps too few to show theirs.
# What one run shows of itself counts as this many further runs, in the estimate and in the t-test.
WEIGHT, FREEDOM = 2, 8


def half_width(sides: list[list[list[Examined]]], times_s: list[list[float]]) -> float:
    """Return half of a 95% interval for the speed-up's logarithm. Each run is a list of parts."""
    runs = [parts[0] for side in sides for parts in side]
    crowding = list(map(_crowding, runs))
    within = statistics.fmean(_deviation(each) ** 2 for each in runs) + statistics.variance(
        crowding
    )
    logarithms = [np.log(each) for each in times_s]
    squares, freedom = sum(float(n.var()) * len(n) for n in logarithms), len(runs) - 2
    variance = (squares + WEIGHT * within) / (freedom + WEIGHT)
    error = math.sqrt(variance * sum(1 / len(each) for each in sides))
    return math.hypot(student_quantile(0.025, freedom + FREEDOM) * error, BETWEEN_PROCESSES / 2)


def _deviation(run: Examined) -> float:
    """Return how much a run's pace wanders, which a longer run does not average out."""
    accounts = [each for each in run.accounts if each.steps_ns is not None and len(each.steps_ns)]
    steps_ns = max((each.steps_ns for each in accounts if each.steps_ns is not None), key=np.mean)
    if len(steps_ns) < 3:
        return UNSEEN_SPREAD
    if len(steps_ns) < 3 * FEWEST_BLOCK_STEPS:
        return float(steps_ns.std(ddof=1) / steps_ns.mean()) / math.sqrt(len(steps_ns))
    blocks = np.array_split(steps_ns, min(BLOCKS, len(steps_ns) // FEWEST_BLOCK_STEPS))
    means = np.array([each.mean() for each in blocks])
    # Medians leave out the job's own stalls, which do average out.
    wandering = np.log([max(np.median(each), 1) for each in blocks]).std(ddof=1)
    return math.hypot(wandering, means.std(ddof=1) / means.mean() / math.sqrt(len(means)))


def _crowding(run: Examined) -> float:
    """Return the logarithm of how much other programs slowed a run, by taking its cores."""
    job = run.job
    if job is None or len(job.others_cpu_ns) < 2:
        return 0
    late = len(job.host) // 2  # The first half may be start-up.
    ran_ns, waited_ns, others_ns = (
        each[-1] - each[late - 1]
        for each in (job.host.cpu_ns, job.host.runnable_ns, job.others_cpu_ns)
    )
    return math.log(1 + max(min(waited_ns, others_ns), 0) / max(ran_ns, 1))
