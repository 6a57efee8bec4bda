"""Tells what a job's small operators come from, since that decides what would replace them."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from whyidle.account.host import is_blocking
from whyidle.account.lines import reads_by_line
from whyidle.account.track import Track
from whyidle.model.columns import ABSENT
from whyidle.model.timeline import HostKind
from whyidle.rules.common.rule import DeviceContext

LEAST_SHARE = 0.35  # Of the operators outside the backward pass.
FEWEST_ROUNDS = 4
MOST_HARMLESS_READS = 4  # In a step, as for its loss and its metrics.
LONGEST_QUOTE = 60
_OVER_TENSORS = re.compile(r"param|state_dict|buffers|weights|grads|tensors", re.IGNORECASE)
FOREACH = (
    "Work on all the tensors in one call, with torch._foreach_ operators such as _foreach_lerp_."
)
GROUPED = (
    "Stack the experts' weights, sort the tokens by expert, and run one batched or grouped matrix "
    "product."
)


class Loop(NamedTuple):
    message: str
    advice: str
    sites: dict[int, float]


def main_loop(context: DeviceContext) -> Loop | None:
    """Return the loop over tensors or experts that issues many of the operators, if one does."""
    operators, timeline, stacks = (
        context.profile.operators,
        context.timeline,
        context.recording.stacks,
    )
    if operators is None or timeline is None or not len(operators.events):
        return None
    by_loop: dict[tuple[str, str, str], Counter[int]] = {}
    for stack, count in Counter(operators.stacks).items():
        # The innermost loop may be over the layers of one expert.
        for loop in {(n.file, n.function, n.loop_over) for n in stacks.walk(stack) if n.loop_over}:
            by_loop.setdefault(loop, Counter())[stack] += count
    differentiated = operators.differentiated_stacks()
    for loop, sites in sorted(by_loop.items(), key=lambda each: (each[1].total(), each[0])):
        over, per_step = loop[2], sites.total() / (operators.steps or 1)
        is_repeated = max(sites.values()) / (operators.steps or 1) >= FEWEST_ROUNDS
        if sites.total() < LEAST_SHARE * len(operators.events) or not is_repeated:
            continue
        issues = f"{over[:LONGEST_QUOTE]}, issues {per_step:,.0f} small operators"
        if "expert" in over.lower():
            return Loop(f"A loop over experts, {issues} a step.", GROUPED, dict(sites))
        if _OVER_TENSORS.search(over) and differentiated.isdisjoint(sites):
            whose = "The optimizer's" if _in_optimizer(context, sites) else "A"
            return Loop(f"{whose} loop over tensors, {issues} a step.", FOREACH, dict(sites))
    return None


def _updates(context: DeviceContext) -> Track:
    assert context.timeline is not None
    updates = context.timeline.host.take(context.timeline.host.kind == HostKind.OPTIMIZER)
    return Track.covering(updates.start_ns, updates.end_ns)


def _in_optimizer(context: DeviceContext, sites: Counter[int]) -> bool:
    operators = context.profile.operators
    assert operators is not None
    starts_ns = operators.events.start_ns[np.isin(operators.stacks, list(sites))]
    return bool((_updates(context).at(starts_ns) == 1).mean() > 0.5)


def reads_on_the_host(context: DeviceContext) -> bool:
    """Whether the model waits for the GPU's values, or the step often does. No graph holds that."""
    timeline, (from_ns, to_ns) = context.timeline, context.profile.judged_ns
    if timeline is None:
        return False
    if timeline.modules:
        running = Track.of(timeline.modules.start_ns, timeline.modules.running)
        if (running.at(timeline.host.start_ns[is_blocking(timeline)]) != ABSENT).any():
            return True
    count = sum(reads_by_line(timeline, from_ns, to_ns).values())
    return count > MOST_HARMLESS_READS * (context.profile.steps or 1)
