"""The accounts of a watched process: hooks give the span, and samples and the window divide it."""

from dataclasses import replace
from typing import Any

import numpy as np

from whyidle.account import eager, graph_runtime
from whyidle.account.apportion import WINDOW_DISTORTIONS, apportion
from whyidle.account.drift import drift_of
from whyidle.account.result import Account, Pace
from whyidle.account.sampled import Sampled
from whyidle.account.steps import StepTimes, in_steps, step_times, throughput, window_notes
from whyidle.account.window import Window, read_window
from whyidle.model.cause import Cause
from whyidle.model.ledger import Ledger
from whyidle.model.recording import Process, Run
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import HostKind

FEWEST_STEADY_STEPS = 2
TOO_FEW_STEPS = (
    "Too few steps to judge: {}, of which the first ones are warm-up. Let the job run for 30."
)
NO_GPU_WORK = (
    "The profiler recorded no work on {}. Another profiler may hold CUPTI, it may be missing from "
    "the library path, or the driver may refuse profiling."
)
TOTALS = (
    "Samples and tokens are totals over {} devices. Compare those, not steps, with a run on fewer."
)


def live_accounts(process: Process, run: Run, stacks: Stacks, launched_ns: int) -> list[Account]:
    times, settings = step_times(run), run.settings
    rates = throughput(run, times, launched_ns)
    first, *others = [
        _judged(Account(process, device, rates, settings.device_name), run, times, stacks)
        for device in settings.devices or [settings.device or "cpu"]
    ]
    if others:
        first = replace(first, notes=(*first.notes, TOTALS.format(1 + len(others))))
    return [first, *others]


def _judged(account: Account, run: Run, times: StepTimes, stacks: Stacks) -> Account:
    if times.steady.sum() < FEWEST_STEADY_STEPS:
        return replace(account, obstacle=TOO_FEW_STEPS.format(account.throughput.steps))
    window, notes = _window(account, run, times)
    is_graph, sampled = run.settings.graph_runtime, Sampled(run, times)
    timed, profiled, lines = (graph_runtime if is_graph else eager).evidence(
        run, sampled, stacks, window, account.on_gpu
    )
    if window is not None:
        profiled.setdefault(Cause.COMPUTE, 0)
        name = window.profile.device_name or account.name
        account = replace(account, profile=window.profile, name=name)
    # The window and the first stack samples saw such a line only while it was cheap.
    if (drift := drift_of(run, times, stacks)) and drift.cause:
        timed[drift.cause] = max(timed.get(drift.cause, 0), drift.share * sampled.span_ns)
        lines[drift.cause] = lines.get(drift.cause) or drift.lines
    distortion = WINDOW_DISTORTIONS[account.on_gpu, is_graph]
    ledger = apportion(int(sampled.span_ns), "step", timed, profiled, distortion)
    return replace(
        account,
        ledger=ledger,
        lines=lines,
        notes=(*notes, *window_notes(run.steps, times, account.on_gpu)),
        steady=times.steady,
        drift=drift,
        steps_ns=times.total_ns[times.steady],
        pace=_pace(ledger, run, times) if account.process.world_size and not is_graph else None,
    )


def _window(account: Account, run: Run, times: StepTimes) -> tuple[Window | None, list[str]]:
    timeline, device = account.process.timeline, account.device
    if not device.startswith(("cpu", "cuda:")):
        return None, [f"Only the CPU was timed: {device} cannot be profiled."]
    if timeline is None:
        return None, []
    if account.on_gpu and int(device.partition(":")[2]) not in timeline.device.device:
        return None, [NO_GPU_WORK.format(device)]
    is_empty = not account.on_gpu and HostKind.OPERATOR not in timeline.host.kind
    return None if is_empty else read_window(run, times, timeline, device), []


def _pace(ledger: Ledger, run: Run, times: StepTimes) -> Pace:
    held_ns: dict[Cause, Any] = {
        cause: ns * min(ledger.causes_ns.get(cause, 0) / max(ns[times.steady].mean(), 1), 1)
        for cause, ns in times.hooked_ns.items()
    }
    steps, samples = run.steps, run.samples
    known = samples.take((samples.cpu_ns >= 0) & in_steps(steps, times.steady, samples.at_ns))
    running = int(known.cpu_ns.sum()) / max(int(known.weight_ns.sum()), 1) if len(known) else None
    work = np.where(steps.positions > 0, steps.positions, steps.samples)
    return Pace(times.steady, held_ns, work, running)
