"""Weighs the evidence of a live run whose runtime computes on threads of its own.

Stack samples say what the host does while the device has nothing. The window divides the rest.
"""

import numpy as np

from whyidle.account.apportion import Amounts, added
from whyidle.account.classify_stacks import classify_stacks
from whyidle.account.sampled import FEWEST_HITS, Evidence, Sampled
from whyidle.account.window import Window
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.recording import Run
from whyidle.model.stacks import Stacks
from whyidle.readers.known_code import is_framework_itself, reads_result

SAMPLED_CAUSES = (Cause.INPUT, Cause.LOGGING, Cause.CHECKPOINT, Cause.PYTHON)
# A profiler slows the step and not the pipeline, so waits are longer without it than under it.
LEAST_WAITING_SHARE = 0.1
MOST_WAITING_GROWTH = 2.5
UNPROFILED_OVERHEAD = 0.75  # Of the profiled overhead.


def evidence(
    run: Run, sampled: Sampled, stacks: Stacks, window: Window | None, on_gpu: bool
) -> Evidence:
    doing, lines, found = _what_samples_do(run, stacks), sampled.hook_lines(), {}
    for cause in SAMPLED_CAUSES:
        extent, fewest_hits = 1.0 * (doing == cause), FEWEST_HITS if cause == Cause.PYTHON else 1
        lines[cause] = added(lines.get(cause, {}), sampled.lines(extent))
        found[cause] = sampled.ordinary_ns(extent) + sampled.stalled_ns(extent, fewest_hits)
    lines[Cause.DISPATCH] = sampled.lines(1.0 * (doing == Cause.DISPATCH))
    timed = added(sampled.hooked_ns, found)
    if window is None:
        return Evidence(timed, {}, lines)

    seen: Amounts = {c: ns for c, ns in window.device_ns.items() if c not in sampled.hooked_ns}
    # What samples did not find in the job's own code is the framework's way to the runtime.
    outside_ns = seen.pop(Cause.PYTHON, 0) + (0 if on_gpu else seen.pop(Cause.UNEXPLAINED, 0))
    seen[Cause.DISPATCH] = seen.get(Cause.DISPATCH, 0) + max(outside_ns - sum(found.values()), 0)
    fetched_ns, waited_ns = float(window.steps.input_ns.mean()), window.device_ns[Cause.INPUT]
    if waited_ns > 2 * fetched_ns:
        timed[Cause.INPUT] += _waiting_in_graph(sampled.span_ns, timed, seen, waited_ns)
    elif on_gpu:
        timed[Cause.INPUT] = max(timed[Cause.INPUT] - max(fetched_ns - waited_ns, 0), 0)
    if not on_gpu:  # A call that compiles also computes, which its hook cannot tell apart.
        excess_ns = max(sum(timed.values()) + seen.get(Cause.COMPUTE, 0) - sampled.span_ns, 0)
        timed[Cause.COMPILE] = max(timed[Cause.COMPILE] - excess_ns, 0)
    return Evidence(timed, seen, lines)


def _waiting_in_graph(span_ns: float, timed: Amounts, seen: Amounts, waited_ns: float) -> float:
    """A step that waits for its pipeline lasts as long as that takes, however fast the rest is."""
    rest_ns = sum(seen.values())
    if waited_ns < LEAST_WAITING_SHARE * (waited_ns + rest_ns):
        return waited_ns
    working_ns = sum(seen.get(cause, 0) for cause in WORKING)
    unprofiled_ns = working_ns + UNPROFILED_OVERHEAD * (rest_ns - working_ns)
    left_ns = span_ns - sum(timed.values()) - unprofiled_ns
    return min(max(left_ns, 0), MOST_WAITING_GROWTH * waited_ns)


def _what_samples_do(run: Run, stacks: Stacks) -> Ints:
    """A cause for each sample, or ABSENT where the device was at work."""
    training = stacks.all_nodes(run.training_stacks)
    by_stack = classify_stacks(stacks, training, run.feeding_stacks)
    for stack in np.unique(run.samples.stack[run.samples.stack != ABSENT]).tolist():
        frames = stacks.walk(stack)
        below_site = frames[: len(frames) - len(stacks.nodes(stacks.site(stack)))]
        if reads_result(frames[0]) and run.settings.device != "cpu":
            by_stack[stack] = Cause.SYNC
        elif by_stack[stack] == ABSENT:
            dispatches = stack in training or any(map(is_framework_itself, below_site))
            by_stack[stack] = Cause.DISPATCH if dispatches else Cause.PYTHON
    return np.where(run.samples.timed == 0, by_stack[run.samples.stack], ABSENT)
