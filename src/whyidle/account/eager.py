"""Weighs the evidence of a live run in which Python starts each operator.

The window cannot tell logging or batch building from the step's own work, and stack samples
cannot tell a wait for the GPU from work. So each corrects the other.
"""

import math
from collections import Counter

import numpy as np

from whyidle.account.apportion import Amounts, added, scaled
from whyidle.account.classify_stacks import builds_batches, classify_stacks, with_whole_calls
from whyidle.account.result import LineWeights
from whyidle.account.sampled import FEWEST_HITS, Evidence, Sampled, fairest
from whyidle.account.steps import in_steps
from whyidle.account.window import Window
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Floats, Ints
from whyidle.model.recording import Run
from whyidle.model.stacks import Stacks
from whyidle.readers.known_code import is_framework_itself

SAMPLED_CAUSES = (Cause.INPUT, Cause.LOGGING, Cause.CHECKPOINT, Cause.COMPILE)
# Of the time between operators, in steps too quick to sample. The profiler adds the rest.
UNSEEN_PYTHON = 0.4
STEP_WORK = (Cause.COMPUTE, Cause.DISPATCH, Cause.PYTHON, Cause.SYNC, Cause.COMMUNICATION)


def evidence(
    run: Run, sampled: Sampled, stacks: Stacks, window: Window | None, on_gpu: bool
) -> Evidence:
    operators = window.profile.operators if window else None
    training = {*run.training_stacks, *(operators.differentiated_stacks() if operators else ())}
    purpose = classify_stacks(stacks, training, _feeding(run, stacks, window))
    fair = fairest(run.samples, in_steps(run.steps, sampled.steady, run.samples.at_ns))
    purpose = with_whole_calls(purpose, stacks, training, run.samples.take(fair))
    doing, hooked, lines = purpose[run.samples.stack], dict(sampled.hooked_ns), sampled.hook_lines()
    working = _not_waiting(sampled, stacks, window, doing) if window and on_gpu else 1.0
    ordinary, stalled = {}, {}
    for cause in SAMPLED_CAUSES:
        extent = working * (doing == cause)
        ordinary[cause], stalled[cause] = sampled.ordinary_ns(extent), sampled.stalled_ns(extent)
        lines[cause] = added(lines.get(cause, {}), sampled.lines(extent))
    if window is None:
        return Evidence(added(hooked, ordinary, stalled), {}, lines)

    python = _python_extent(stacks, window)[run.samples.stack]
    plain_python = python * (doing == ABSENT)
    stalled[Cause.PYTHON] = sampled.stalled_ns(plain_python, FEWEST_HITS)
    lines |= {Cause.PYTHON: sampled.lines(plain_python), Cause.SYNC: window.sync_lines}
    for cause in (Cause.ALLOCATOR, Cause.COMMUNICATION):
        lines[cause] = lines.get(cause) or _plain(window.traced_ns.get(cause, {}), purpose)

    seen = {cause: float(ns) for cause, ns in window.device_ns.items() if cause not in hooked}
    seen[Cause.ALLOCATOR] = 0 if hooked[Cause.ALLOCATOR] else window.device_ns[Cause.ALLOCATOR]
    for cause in (Cause.DISPATCH,) if on_gpu else (Cause.DISPATCH, Cause.COMPUTE):
        traced = window.traced_ns.get(cause, {})
        if traced_ns := sum(traced.values()):
            seen[cause] = seen.get(cause, 0) * sum(_plain(traced, purpose).values()) / traced_ns
    if all_python_ns := sampled.ordinary_ns(python):
        plain_share = min(sampled.ordinary_ns(plain_python) / all_python_ns, 1)
        seen[Cause.PYTHON] = seen.get(Cause.PYTHON, 0) * plain_share

    if window.traced_ns:
        _limit_python(seen, sampled, plain_python)
    if on_gpu:
        return Evidence(_exposed(sampled, window, hooked, ordinary, stalled), seen, lines)
    if window.traced_ns:
        ordinary[Cause.PYTHON] = _take_sure_python(seen, sampled, plain_python)
    return Evidence(added(hooked, ordinary, stalled), seen, lines)


def _not_waiting(sampled: Sampled, stacks: Stacks, window: Window, doing: Ints) -> Floats:
    """For each sample, how far it is the host's own work, and no wait for the GPU."""
    working = np.ones(len(doing))
    if not window.traced_ns:  # The waits that the window saw may be on any line.
        named_ns = sampled.ordinary_ns(working * (doing != ABSENT))
        return working * max(1 - window.host_ns[Cause.SYNC] / max(named_ns, 1), 0)
    sites = np.array([*map(stacks.site, range(len(stacks))), ABSENT])[sampled.samples.stack]
    for site in window.traced_ns.get(Cause.SYNC, {}):
        # Tracing only slows a line, so what it takes beyond its traced work is waiting.
        work_ns = sum(own.get(site, 0) for c, own in window.traced_ns.items() if c != Cause.SYNC)
        working[sites == site] = min(
            work_ns / max(sampled.ordinary_ns(1.0 * (sites == site)), 1), 1
        )
    return working


def _exposed(
    sampled: Sampled, window: Window, hooked: Amounts, ordinary: Amounts, stalled: Amounts
) -> Amounts:
    """Host time costs nothing while the GPU works through its queue."""

    def hidden_ns(cause: Cause) -> float:
        return max(window.host_ns[cause] - window.device_ns[cause], 0)

    for cause in (Cause.INPUT, Cause.GC, Cause.ALLOCATOR):
        hooked[cause] = max(hooked[cause] - hidden_ns(cause), 0)
    covered_ns = max(hidden_ns(Cause.PYTHON) - window.device_ns[Cause.SYNC], 0)
    exposure = 1 - min(covered_ns / max(window.host_ns[Cause.PYTHON], 1), 1)
    # No window sees a rare stall, but the device's clock shows what all of them cost.
    busy_ns = sum(window.device_ns[cause] for cause in (*WORKING, Cause.QUEUED))
    lost_ns = max(sampled.span_ns - max(sampled.ordinary_step_ns, busy_ns), 0)
    if lost_ns < min(sampled.in_stalls_ns / 2, sampled.stalled_share * sampled.ordinary_step_ns):
        stalled = {
            Cause.SYNC: lost_ns
        }  # They mostly wait, and cost only the refilling of the queue.
    exposed = {cause: ns * exposure for cause, ns in ordinary.items()}
    return added(hooked, exposed, scaled(stalled, lost_ns))


def _limit_python(seen: Amounts, sampled: Sampled, extent: Floats) -> None:
    """To what unprofiled samples allow the job's own lines."""
    (_, most_ns), between_ns = sampled.ordinary_bounds_ns(extent), seen.get(Cause.PYTHON, 0)
    if math.isinf(most_ns) and not sampled.lines(extent):
        most_ns = UNSEEN_PYTHON * between_ns
    seen[Cause.PYTHON] = min(between_ns, most_ns)
    # The rest of the time between operators is the framework's own, such as freeing tensors.
    seen[Cause.DISPATCH] = seen.get(Cause.DISPATCH, 0) + between_ns - seen[Cause.PYTHON]


def _take_sure_python(seen: Amounts, sampled: Sampled, extent: Floats) -> float:
    """Takes out of `seen`, and returns, the Python time that unprofiled samples vouch for."""
    (least_ns, _), python_ns = sampled.ordinary_bounds_ns(extent), seen[Cause.PYTHON]
    sure_ns = max(min(python_ns, least_ns), sampled.surely_ordinary_ns(extent))
    seen[Cause.PYTHON] = max(python_ns - sure_ns, 0)
    return sure_ns


def _plain(lines: LineWeights, purpose: Ints) -> LineWeights:
    return {stack: ns for stack, ns in lines.items() if purpose[stack] == ABSENT}


def _feeding(run: Run, stacks: Stacks, window: Window | None) -> set[int]:
    """Lines that build the batch, but for those that are only a string of tiny operators."""
    feeding = set(run.feeding_stacks)
    balance: Counter[int] = Counter()
    for cause in STEP_WORK:
        for stack, ns in window.traced_ns.get(cause, {}).items() if window else ():
            for node in feeding.intersection(stacks.nodes(stack)):
                balance[node] += int(ns if cause == Cause.DISPATCH else -ns)
                if any(map(builds_batches, stacks.walk(stack))):
                    balance[node] -= int(2 * ns)
    return {node for node in feeding if balance[node] <= 0}


def _python_extent(stacks: Stacks, window: Window) -> Floats:
    """For each stack, how much of its time is Python between operators. Index ABSENT works too."""
    python = window.traced_ns.get(Cause.PYTHON, {})
    total = added(*(window.traced_ns.get(cause, {}) for cause in STEP_WORK))
    extent = np.zeros(len(stacks) + 1)
    for stack in range(len(stacks)) if total else ():
        site = stacks.site(stack)
        if site != ABSENT and not is_framework_itself(stacks.leaf(stack)):
            # A line that the traced steps never reached is no part of the usual arithmetic.
            extent[stack] = python.get(site, 0) / total[site] if total.get(site) else 1
    return extent
