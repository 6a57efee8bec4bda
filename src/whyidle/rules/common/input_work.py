"""Where batches are built, and whether that work computes or waits. Shared by the input rules."""

import numpy as np

from whyidle.account.result import LineWeights
from whyidle.account.sampled import fairest
from whyidle.account.steps import in_steps
from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.model.recording import Loader, Samples
from whyidle.rules.common.rule import DeviceContext

MOST_WORKERS_SUGGESTED = 8


def slowest_loader(context: DeviceContext) -> Loader | None:
    """The training loader whose `for` line holds the most input time."""
    stacks = context.recording.stacks

    def weight(loader: Loader) -> float:
        site = stacks.site(loader.used_at)
        lines = context.lines(Cause.INPUT).items()
        return sum(ns for stack, ns in lines if site in stacks.nodes(stack))

    return max(context.run.loaders, key=weight, default=None) if context.run else None


def pinning_advice(context: DeviceContext) -> str:
    loader = slowest_loader(context)
    if loader is None:
        pin = "Pin the tensors, as pin_memory=True on a DataLoader does"
    elif loader.pins:
        pin = "Call .pin_memory() on the tensors that the loader does not pin"
    else:
        pin = f"Try {context.phrase('pin_memory=true', 'pin_memory=True')}"
    return f"{pin}, and copy with non_blocking=True."


def building_samples(context: DeviceContext) -> Samples | None:
    """Samples of whichever process or thread builds the batches."""
    run, steady = context.run, context.account.steady
    if run is None or steady is None:
        return None
    loader = slowest_loader(context)
    workers = run.worker_samples.take(fairest(run.worker_samples, run.worker_samples.timed == 1))
    if len(workers) and (loader.workers if loader else _waits_on_a_thread(context)):
        return workers
    own = np.isin(run.samples.stack, list(context.lines(Cause.INPUT)))
    return run.samples.take(
        fairest(run.samples, own & in_steps(run.steps, steady, run.samples.at_ns))
    )


def _waits_on_a_thread(context: DeviceContext) -> bool:
    lines, stacks = context.lines(Cause.INPUT), context.recording.stacks
    waiting = (ns for s, ns in lines.items() if s >= 0 and stacks.leaf(s).function == "wait")
    return sum(waiting) > sum(lines.values()) / 2


def building_lines(context: DeviceContext) -> LineWeights:
    samples = building_samples(context)
    if samples is None or np.isin(samples.stack, list(context.lines(Cause.INPUT))).all():
        return context.lines(Cause.INPUT)
    return dict(sum_by(samples.stack, samples.weight_ns))


def waiting_share(samples: Samples | None) -> float | None:
    """How much of the building was spent off the CPU."""
    known = samples.take(samples.cpu_ns >= 0) if samples is not None else None
    if known is None or not known.weight_ns.sum():
        return None
    return max(1 - int(known.cpu_ns.sum()) / int(known.weight_ns.sum()), 0)
