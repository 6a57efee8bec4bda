"""The account of a watched process: hooks give the span, samples and the window divide it."""

from collections import Counter
from typing import Any

import numpy as np

from whyidle.account import fit, graphs
from whyidle.account.purposes import builds_batches, purposes
from whyidle.account.result import Account, LineWeights, Pace
from whyidle.account.sampled import FEWEST_HITS, Sampled
from whyidle.account.steps import (
    StepTimes,
    in_steps,
    slowdown_after_window,
    step_times,
    throughput,
    window_delay_ns,
)
from whyidle.account.window import Window, read_window
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Floats, Ints
from whyidle.model.ledger import Ledger
from whyidle.model.recording import Process, Run
from whyidle.model.stacks import Stacks

SAMPLED_CAUSES = (Cause.INPUT, Cause.LOGGING, Cause.CHECKPOINT, Cause.COMPILE)
STEP_WORK = (Cause.COMPUTE, Cause.DISPATCH, Cause.PYTHON, Cause.SYNC, Cause.COMMUNICATION)
FEWEST_STEADY_STEPS = 2
NOTICEABLE_DELAY_S = 1.0


def live_accounts(process: Process, run: Run, stacks: Stacks, launched_ns: int) -> list[Account]:
    times, settings = step_times(run), run.settings
    rates = throughput(run.steps, times, launched_ns)
    accounts = [
        _judged(Account(process, device, rates, settings.device_name), run, times, stacks)
        for device in settings.devices or [settings.device or "cpu"]
    ]
    if len(accounts) > 1:
        accounts[0].notes.append(
            f"Samples and tokens are totals over {len(accounts)} devices. Compare those, not "
            "steps, with a run on fewer."
        )
    return accounts


def _judged(account: Account, run: Run, times: StepTimes, stacks: Stacks) -> Account:
    process, is_graph = account.process, run.settings.graph_runtime
    if times.steady.sum() < FEWEST_STEADY_STEPS:
        account.obstacle = (
            f"Too few steps to judge: {len(run.steps)}, of which the first ones are warm-up. "
            "Let the job run for 30."
        )
        return account
    account.steady, account.steps_ns = times.steady, times.total_ns[times.steady]
    window = None
    if not account.device.startswith(("cpu", "cuda:")):
        account.notes.append(f"Only the host was timed: {account.device} cannot be profiled.")
    elif process.timeline is not None and not is_graph:
        window = read_window(account, run, times, process.timeline)
    if not is_graph and (slowdown := slowdown_after_window(run.steps, times)):
        account.notes.append(
            f"Steps stayed {slowdown:.0%} slower after the profiler window than before it. "
            "--light times the job without one."
        )
    if (delay_s := window_delay_ns(run.steps, times) / 1e9) >= NOTICEABLE_DELAY_S:
        account.notes.append(
            f"The profiler window delayed the job by {delay_s:.1f} s, which its own log will show. "
            "These figures leave that out."
        )
    span_ns = float(times.total_ns[times.steady].mean())
    account.profiled = window is not None
    if is_graph:
        amounts = graphs.divide(account, run, times, stacks)
    else:
        amounts = _divide(account, run, times, stacks, window, span_ns)
    causes_ns = {cause: int(ns) for cause, ns in amounts.items() if ns >= 1}
    if account.profiled:
        causes_ns.setdefault(Cause.COMPUTE, 0)  # Measured, even where it comes to nothing.
    rest_ns = int(span_ns) - sum(causes_ns.values())
    # A few nanoseconds are rounding, not a cause.
    last = Cause.UNEXPLAINED if rest_ns > len(Cause) else max(causes_ns, key=causes_ns.__getitem__)
    causes_ns[last] = causes_ns.get(last, 0) + rest_ns
    account.ledger = Ledger(int(span_ns), causes_ns, "step")
    if process.world_size and not is_graph:
        account.pace = _pace(account.ledger, run, times)
    return account


def _pace(ledger: Ledger, run: Run, times: StepTimes) -> Pace:
    held_ns: dict[Cause, Any] = {
        cause: ns * min(ledger.causes_ns.get(cause, 0) / max(ns[times.steady].mean(), 1), 1)
        for cause, ns in times.hooked_ns.items()
    }
    steps = run.steps
    known = run.samples.take(
        (run.samples.cpu_ns >= 0) & in_steps(steps, times.steady, run.samples.at_ns)
    )
    running = int(known.cpu_ns.sum()) / max(int(known.weight_ns.sum()), 1) if len(known) else None
    work = np.where(steps.positions > 0, steps.positions, steps.samples)
    return Pace(times.steady, held_ns, work, running)


def _divide(
    account: Account,
    run: Run,
    times: StepTimes,
    stacks: Stacks,
    window: Window | None,
    span_ns: float,
) -> fit.Amounts:
    sampled = Sampled(run, times)
    purpose = purposes(stacks, _training_nodes(run, stacks), _feeding(run, stacks, window))
    sample_purpose = purpose[run.samples.stack]
    hooked = {cause: float(ns[times.steady].mean()) for cause, ns in times.hooked_ns.items()}
    account.lines |= sampled.hook_lines(hooked[Cause.INPUT])
    ordinary, stalled = {}, {}
    for cause in SAMPLED_CAUSES:
        extent = (sample_purpose == cause).astype(np.float64)
        ordinary[cause], stalled[cause] = sampled.ordinary_ns(extent), sampled.stalled_ns(extent)
        account.lines[cause] = fit.added(account.lines.get(cause, {}), sampled.lines(extent))
    if window is None:
        return fit.fit_host_only(span_ns, fit.added(hooked, ordinary, stalled))

    python = _python_extent(stacks, window)[run.samples.stack]
    plain_python = python * (sample_purpose == ABSENT)
    account.lines[Cause.PYTHON] = sampled.lines(plain_python)
    for cause in (Cause.ALLOCATOR, Cause.COMMUNICATION):
        traced = window.traced_ns.get(cause, {})
        own = {stack: ns for stack, ns in traced.items() if purpose[stack] == ABSENT}
        account.lines[cause] = account.lines.get(cause) or own
    stalled[Cause.PYTHON] = sampled.stalled_ns(plain_python, FEWEST_HITS)

    # The window cannot tell logging or batch building from the step's own work. Take them out.
    seen = {cause: float(ns) for cause, ns in window.device_ns.items() if cause not in hooked}
    seen[Cause.ALLOCATOR] = 0 if hooked[Cause.ALLOCATOR] else window.device_ns[Cause.ALLOCATOR]
    for cause in (Cause.DISPATCH,) if account.on_gpu else (Cause.DISPATCH, Cause.COMPUTE):
        seen[cause] = seen.get(cause, 0) * _plain_share(window.traced_ns.get(cause, {}), purpose)
    if all_python_ns := sampled.ordinary_ns(python):
        plain_share = min(sampled.ordinary_ns(plain_python) / all_python_ns, 1)
        seen[Cause.PYTHON] = seen.get(Cause.PYTHON, 0) * plain_share

    if not account.on_gpu:
        if window.traced_ns:
            ordinary[Cause.PYTHON] = _settle_python(seen, sampled, plain_python)
        return fit.fit_cpu(span_ns, fit.added(hooked, ordinary, stalled), seen)

    # Host time costs nothing while the GPU works through its queue.
    def hidden_ns(cause: Cause) -> float:
        return max(window.host_ns[cause] - window.device_ns[cause], 0)

    for cause in (Cause.INPUT, Cause.GC, Cause.ALLOCATOR):
        hooked[cause] = max(hooked[cause] - hidden_ns(cause), 0)
    covered_ns = hidden_ns(Cause.PYTHON) - window.device_ns[Cause.SYNC]
    exposure = 1 - min(max(covered_ns, 0) / max(window.host_ns[Cause.PYTHON], 1), 1)
    ordinary = {cause: ns * exposure for cause, ns in ordinary.items()}
    return fit.fit_gpu(span_ns, fit.added(hooked, ordinary, stalled), seen)


def _settle_python(seen: fit.Amounts, sampled: Sampled, extent: Floats) -> float:
    """Takes out of `seen`, and returns, the Python time that unprofiled samples vouch for."""
    least_ns, most_ns = sampled.ordinary_bounds_ns(extent)
    between_ns = seen.get(Cause.PYTHON, 0)
    python_ns = min(between_ns, most_ns)
    # The rest of the time between operators is torch's own, such as freeing tensors.
    seen[Cause.DISPATCH] += between_ns - python_ns
    sure_ns = max(min(python_ns, least_ns), sampled.surely_ordinary_ns(extent))
    seen[Cause.PYTHON] = max(python_ns - sure_ns, 0)
    return sure_ns


def _plain_share(lines: LineWeights, purpose: Ints) -> float:
    total = sum(lines.values())
    return (
        sum(ns for stack, ns in lines.items() if purpose[stack] == ABSENT) / total if total else 1
    )


def _training_nodes(run: Run, stacks: Stacks) -> set[int]:
    return {node for stack in run.training_stacks for node in stacks.nodes(stack)}


def _feeding(run: Run, stacks: Stacks, window: Window | None) -> set[int]:
    """Lines that build the batch, but for those that are only a string of tiny operators."""
    feeding = set(run.feeding_stacks)
    if window is None:
        return feeding
    balance: Counter[int] = Counter()
    for cause in STEP_WORK:
        for stack, ns in window.traced_ns.get(cause, {}).items():
            for node in feeding.intersection(stacks.nodes(stack)):
                balance[node] += int(ns if cause == Cause.DISPATCH else -ns)
                if any(map(builds_batches, stacks.walk(stack))):
                    balance[node] -= int(2 * ns)
    return {node for node in feeding if balance[node] <= 0}


def _python_extent(stacks: Stacks, window: Window) -> Floats:
    """For each stack, how much of its time is Python between operators. Index ABSENT works too."""
    python = window.traced_ns.get(Cause.PYTHON, {})
    total = fit.added(*(window.traced_ns.get(cause, {}) for cause in STEP_WORK))
    extent = np.zeros(len(stacks) + 1)
    for stack in range(len(stacks)):
        site, leaf = stacks.site(stack), stacks.leaf(stack)
        in_torch = leaf.origin == "framework" and "numpy" not in leaf.file
        if site != ABSENT and not in_torch and total:
            # A line that the traced steps never reached is no part of the usual arithmetic.
            extent[stack] = python.get(site, 0) / total[site] if total.get(site) else 1
    return extent
