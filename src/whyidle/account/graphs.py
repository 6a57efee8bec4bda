"""The live accounts of TensorFlow and JAX, whose runtimes compute on threads of their own.

Stack samples say what the host does while the device has nothing. The window divides the rest.
"""

import numpy as np

from whyidle.account import fit
from whyidle.account.cpu import runtime_track
from whyidle.account.gpu import gpu_track
from whyidle.account.purposes import purposes
from whyidle.account.result import Account
from whyidle.account.sampled import FEWEST_HITS, Sampled
from whyidle.account.steps import StepTimes
from whyidle.account.trace import describe_gpu
from whyidle.account.track import Track
from whyidle.account.window import hook_track
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Floats
from whyidle.model.recording import Phase, Run
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import HostKind, Timeline

SAMPLED_CAUSES = (Cause.INPUT, Cause.LOGGING, Cause.CHECKPOINT, Cause.PYTHON)
# A profiler slows the step and not the pipeline, so waits are longer without it than under it.
LEAST_WAITING_SHARE = 0.1
MOST_WAITING_GROWTH = 2.5
# Where the host reads a result, and so waits for the device.
_READS = ("_value", "_numpy", "numpy", "block_until_ready", "__array__", "item")


def divide(account: Account, run: Run, times: StepTimes, stacks: Stacks) -> fit.Amounts:
    span_ns = float(times.total_ns[times.steady].mean())
    timed = {cause: float(ns[times.steady].mean()) for cause, ns in times.hooked_ns.items()}
    sampled = Sampled(run, times)
    account.lines |= sampled.hook_lines(timed[Cause.INPUT])
    doing = _what_samples_do(run, stacks)
    for cause in (*SAMPLED_CAUSES, Cause.DISPATCH):
        extent: Floats = (doing == cause).astype(np.float64)
        account.lines[cause] = fit.added(account.lines.get(cause, {}), sampled.lines(extent))
        if cause != Cause.DISPATCH:
            fewest_hits = FEWEST_HITS if cause == Cause.PYTHON else 1
            amount_ns = sampled.ordinary_ns(extent) + sampled.stalled_ns(extent, fewest_hits)
            timed[cause] = timed.get(cause, 0) + amount_ns
    timeline = account.process.timeline
    steps = run.steps.take(run.steps.phase == Phase.PROFILED)
    if timeline is None or not len(steps):
        return fit.fit_host_only(span_ns, timed)

    account.judged_ns = from_ns, to_ns = int(steps.start_ns[0]), int(steps.end_ns[-1])
    track = _device_track(account, timeline, hook_track(run))
    seen = {Cause(cause): ns / len(steps) for cause, ns in track.totals_ns(from_ns, to_ns).items()}
    fetched_ns, waited_ns = float(steps.input_ns.mean()), seen.pop(Cause.INPUT, 0)
    for cause in (*times.hooked_ns, Cause.LOGGING):
        seen.pop(cause, None)
    # What samples did not find in the job's own code is the framework's way to the runtime.
    outside_ns = seen.pop(Cause.PYTHON, 0) + (
        0 if account.on_gpu else seen.pop(Cause.UNEXPLAINED, 0)
    )
    sampled_ns = (
        sum(timed[cause] for cause in SAMPLED_CAUSES)
        - times.hooked_ns[Cause.INPUT][times.steady].mean()
    )
    seen[Cause.DISPATCH] = seen.get(Cause.DISPATCH, 0) + max(outside_ns - sampled_ns, 0)
    if waited_ns > 2 * fetched_ns:
        timed[Cause.INPUT] += _waiting_in_graph(span_ns, timed, seen, waited_ns)
    elif account.on_gpu and account.profiled:
        timed[Cause.INPUT] = max(timed[Cause.INPUT] - max(fetched_ns - waited_ns, 0), 0)
    if not account.profiled:
        return fit.fit_host_only(span_ns, timed)
    account.track, account.window_steps = track, len(steps)
    return fit.fit_graph(span_ns, timed, seen, account.on_gpu)


def _device_track(account: Account, timeline: Timeline, known: Track) -> Track:
    from_ns, to_ns = account.judged_ns
    index = int(account.device.partition(":")[2] or ABSENT)
    if not account.on_gpu:
        track = runtime_track(timeline, known, index)
        account.profiled = bool((timeline.host.kind == HostKind.OPERATOR).any())
        account.activity_span_ns = to_ns - from_ns
        account.activity_ns = track.totals_ns(from_ns, to_ns).get(Cause.COMPUTE)
        return track
    if not (timeline.device.device == index).any():
        account.notes.append(
            f"The window recorded no work on {account.device}. CUPTI may be missing from the "
            "library path, or held by another profiler."
        )
        return runtime_track(timeline, known, ABSENT)
    account.work, account.profiled = describe_gpu(account, timeline, index), True
    track = gpu_track(account, timeline, account.work, known)
    # The window begins and ends on an empty queue, where no launch explains the gap.
    host = runtime_track(timeline, known, None)
    edges = Track.of(
        np.array([account.work.start_ns[0], account.work.end_ns.max()]), np.array([1, ABSENT])
    )
    edges_ns, inside, causes = edges.align(host)
    return Track(edges_ns, np.where(inside == 1, ABSENT, causes)).filled_from(track)


def _waiting_in_graph(
    span_ns: float, timed: fit.Amounts, seen: fit.Amounts, waited_ns: float
) -> float:
    """A step that waits for its pipeline lasts as long as that takes, however fast the rest is."""
    rest_ns = sum(seen.values())
    if waited_ns < LEAST_WAITING_SHARE * (waited_ns + rest_ns):
        return waited_ns
    working_ns = sum(seen.get(cause, 0) for cause in WORKING)
    unprofiled_ns = working_ns + fit.DISPATCH_KEPT[1] * (rest_ns - working_ns)
    left_ns = span_ns - sum(timed.values()) - unprofiled_ns
    return min(max(left_ns, 0), MOST_WAITING_GROWTH * waited_ns)


def _what_samples_do(run: Run, stacks: Stacks) -> np.ndarray:
    """A cause for each sample, or ABSENT where the device was at work."""
    training = {node for stack in run.training_stacks for node in stacks.nodes(stack)}
    by_stack = purposes(stacks, training, set(run.feeding_stacks))
    for stack in np.unique(run.samples.stack[run.samples.stack != ABSENT]).tolist():
        site, leaf = stacks.site(stack), stacks.leaf(stack)
        in_framework = any(
            frame.origin == "framework" and "numpy" not in frame.file.rpartition("-packages")[2][:7]
            for frame in stacks.walk(stack)[: len(stacks.nodes(stack)) - len(stacks.nodes(site))]
        )
        if leaf.origin == "framework" and leaf.function in _READS and run.settings.device != "cpu":
            by_stack[stack] = Cause.SYNC
        elif by_stack[stack] == ABSENT:
            by_stack[stack] = Cause.DISPATCH if in_framework or stack in training else Cause.PYTHON
    return np.where(run.samples.timed == 0, by_stack[run.samples.stack], ABSENT)
