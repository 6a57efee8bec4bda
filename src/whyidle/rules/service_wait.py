import re

import numpy as np

from whyidle.account.steps import in_steps
from whyidle.model.cause import Cause
from whyidle.model.stacks import Frame
from whyidle.readers.known_code import waits_for_thread
from whyidle.rules.common.input_work import waiting_share
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

LEAST_ASLEEP = 0.6
LEAST_SIDE_BY_SIDE = 0.35  # Calls that run in threads already have less left to gain.
AHEAD = "Start that work a step ahead, so that it runs while the model trains."
_WAITING_MODULES = re.compile(
    r"/(socket|ssl|subprocess|selectors|multiprocessing/connection|grpc/_channel)\.py$"
)
# A client that is compiled leaves its caller's line as the innermost frame.
_WAITING_CALLS = re.compile(
    r"\.(recv\w*|execute\w*|fetch(one|many|all))\(|\bos\.(system|wait\w*)\("
)
REMEDY = (
    "Make the calls side by side, as with a ThreadPoolExecutor; in one request; or ahead of time."
)


def sleeps(frames: list[Frame]) -> bool:
    """Whether a stack is in a call that waits for a socket, a process or another thread."""
    in_module = any(_WAITING_MODULES.search(each.file) or waits_for_thread(each) for each in frames)
    return in_module or any(_WAITING_CALLS.search(each.code or "") for each in frames[:1])


def check(context: DeviceContext) -> Claim | None:
    run, steady, stacks = context.run, context.account.steady, context.recording.stacks
    python = context.lines(Cause.PYTHON)
    lines = {stack: ns for stack, ns in python.items() if sleeps(stacks.walk(stack))}
    if run is None or steady is None or not sum(lines.values()):
        return None
    share = context.share(Cause.PYTHON) * sum(lines.values()) / sum(python.values())
    own = np.isin(run.samples.stack, list(lines)) & in_steps(run.steps, steady, run.samples.at_ns)
    asleep = waiting_share(run.samples.take(own)) or 0
    if asleep < LEAST_ASLEEP or not context.loses_real_time(share):
        return None
    in_threads_ns = sum(ns for stack, ns in lines.items() if waits_for_thread(stacks.leaf(stack)))
    is_side_by_side = in_threads_ns > sum(lines.values()) / 2
    if is_side_by_side and share < LEAST_SIDE_BY_SIDE:
        return None
    return Claim(
        "Each step sleeps until a service, or another process or thread, answers.",
        [AHEAD if is_side_by_side else REMEDY],
        context.where(lines),
        {"off_cpu_share": round(asleep, 2)},
        {Cause.PYTHON: share},
        would_not_help=["faster Python there (the thread is asleep)"],
    )


RULE = Rule(
    "service-wait",
    "waiting for a service",
    problem="The training thread sleeps in a socket, a pipe or a child process.",
    evidence="Stack samples in such a call, with the thread off the CPU for 60% of them, outside "
    "the loader, the collectives and logging.",
    remedy=REMEDY,
    check=check,
)
