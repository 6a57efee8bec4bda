"""The accounts of a process known only from a trace."""

import copy
from dataclasses import replace

import numpy as np

from whyidle.account.apportion import apportion
from whyidle.account.classify_stacks import classify_stacks
from whyidle.account.gpu import device_marks
from whyidle.account.lines import line_track, operators_in, sync_lines, time_by_line
from whyidle.account.lockstep import rank_steps
from whyidle.account.profile import causes_in, profile_of
from whyidle.account.result import Account
from whyidle.account.track import DAWN_NS, Track, nesting_depth
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import Ints
from whyidle.model.recording import Process
from whyidle.model.report import Throughput
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import MAIN_THREAD, DeviceKind, HostKind, Timeline

FEWEST_ACTIVITIES = 3
# A step marker this much shorter than the others is the stub that stopping the profiler leaves.
STUB_SHARE = 0.05
ONE_OFF_NS = 50_000_000
ONE_OFF_CAUSES = (Cause.DISPATCH, Cause.ALLOCATOR, Cause.PYTHON, Cause.SYNC, Cause.QUEUED)

NO_KERNELS = (
    "The trace shows calls to the GPU but none of its kernels, so it cannot say whether the GPU "
    "was busy. Profile again with ProfilerActivity.CUDA, and with no other profiler attached."
)
HOST_ONLY = (
    "The trace holds host events only, from a machine that has a GPU, so it cannot say what the "
    "GPU did. Profile again with ProfilerActivity.CUDA."
)
ONLY_COPIES = "The trace shows copies on {} but no kernels, so that GPU is not judged."
TOO_LITTLE = "The trace holds too little GPU work to judge. Profile whole steps."
NO_TIME = "The trace covers no time. Profile whole steps."
ONE_STEP = "The trace holds one step, and cannot show how long the GPU waits between steps."
ONE_OFFS = (
    "A few long, one-off stalls, as in a cold start, fill {:.0%} of the trace. They count as "
    "unexplained. Profile after some warm-up steps."
)


def trace_accounts(process: Process, timeline: Timeline, stacks: Stacks) -> list[Account]:
    marks_ns, host = step_marks(timeline), timeline.host
    launches = np.isin(host.kind, (HostKind.LAUNCH, HostKind.GRAPH_LAUNCH)).any()
    blank = Account(process, "", Throughput(steps=len(marks_ns) - 1 if len(marks_ns) else None))
    devices = [f"cuda:{index}" for index in np.unique(timeline.device.device).tolist()]
    if not devices and (launches or HostKind.COPY in host.kind):
        return [replace(blank, obstacle=NO_KERNELS)]
    if not devices and (timeline.gpus or HostKind.OPERATOR not in host.kind):
        return [replace(blank, obstacle=HOST_ONLY)]
    known = _known_from_stacks(timeline, stacks)
    accounts = [
        _judged(replace(blank, device=d), timeline, known, marks_ns) for d in devices or ["cpu"]
    ]
    is_lost = (
        devices
        and launches
        and np.isin(timeline.device.kind, (DeviceKind.COPY, DeviceKind.FILL)).all()
    )
    return [replace(each, obstacle=NO_KERNELS) for each in accounts] if is_lost else accounts


def step_marks(timeline: Timeline) -> Ints:
    """When the first step began, and when each step ended, on the host."""
    host = timeline.host.take(timeline.host.thread == MAIN_THREAD)
    steps = host.take(host.kind == HostKind.STEP)
    if len(steps):
        lengths_ns = steps.end_ns - steps.start_ns
        if lengths_ns[-1] < STUB_SHARE * np.median(lengths_ns[:-1] if len(steps) > 1 else 0):
            steps = steps.take(np.arange(len(steps) - 1))
        return np.maximum.accumulate(np.append(steps.start_ns[0], steps.end_ns))
    updates = host.take(host.kind == HostKind.OPTIMIZER)
    updates = updates.take(nesting_depth(updates.start_ns, updates.end_ns) == 0)
    if not len(updates):
        return np.array([], dtype=np.int64)
    return np.append(host.start_ns[0], updates.end_ns[updates.name == updates.name[0]])


def _known_from_stacks(timeline: Timeline, stacks: Stacks) -> Track:
    lines, host = line_track(timeline), timeline.host
    updates = host.take((host.kind == HostKind.OPTIMIZER) & (host.thread == MAIN_THREAD))
    training = set(lines.at(updates.start_ns).tolist())
    if len(timeline.lines):
        training |= operators_in(timeline, DAWN_NS, -DAWN_NS, None).differentiated_stacks()
    return Track(lines.edges_ns, classify_stacks(stacks, training)[lines.values]).simplified()


def _judged(account: Account, timeline: Timeline, known: Track, marks_ns: Ints) -> Account:
    host, ends_ns = timeline.host, marks_ns
    edges_ns = (
        marks_ns
        if len(marks_ns) or account.on_gpu
        else np.array([host.start_ns.min(), host.end_ns.max()])
    )
    period_ns = (int(edges_ns[0]), int(edges_ns[-1])) if len(edges_ns) else (0, 0)
    profile = profile_of(timeline, account.device, known, period_ns)
    track, work, (from_ns, to_ns) = profile.track, profile.work, period_ns
    assert track is not None
    if work is not None:
        from_ns, to_ns = int(work.start_ns[0]), int(work.end_ns.max())
        ends_ns = device_marks(timeline, work, marks_ns)
        edges_ns = ends_ns if len(marks_ns) else np.array([from_ns, to_ns])
    # Steps go by the profiler's numbers, which all ranks share. With none, the trace is one.
    markers = host.name[host.kind == HostKind.STEP]
    digits = timeline.names[markers[0]].rpartition("#")[2] if len(markers) else ""
    numbers = np.arange(len(edges_ns) - 1) + (int(digits[:9]) if digits.isdecimal() else 0)
    by_number = rank_steps(
        host if work is None else work, track, numbers, edges_ns[:-1], edges_ns[1:]
    )

    # One step has no neighbour to be timed against, so take the longer of its two sides.
    lengths_ns = (
        np.maximum(np.diff(marks_ns), np.diff(ends_ns)) if len(marks_ns) == 2 else np.diff(ends_ns)
    )
    warm_up, rates = (
        _warm_up_steps(track, ends_ns) if len(lengths_ns) > 2 else 0,
        copy.copy(account.throughput),
    )
    if warm_up:
        from_ns, rates.warmup_s = int(ends_ns[warm_up]), int(ends_ns[warm_up] - from_ns) / 1e9
    steps = len(lengths_ns) - warm_up or None
    # The first step's wait for its batch came before any device work, and is missing.
    lengths_ns = lengths_ns[max(warm_up, len(lengths_ns) > 1) :]
    if lengths_ns.sum() > 0:
        rates.step_ms, rates.steady_steps = float(lengths_ns.mean()) / 1e6, len(lengths_ns)
    steps_ns = lengths_ns if rates.step_ms else None
    account = replace(
        account, throughput=rates, steps_ns=steps_ns, name=profile.device_name, profile=profile
    )
    if to_ns <= from_ns:
        return replace(account, obstacle=_gpu_obstacle(account, timeline) or NO_TIME)
    doubts: list[str] = []
    if len(ends_ns) <= 3 and account.on_gpu:
        track = _without_one_offs(track, from_ns, to_ns, doubts)
    if timeline.graph_runtime and len(marks_ns) == 2 and account.on_gpu:
        doubts.append(ONE_STEP)
    obstacle = _gpu_obstacle(account, timeline)
    ledger = apportion(to_ns - from_ns, "trace", {}, causes_in(track, from_ns, to_ns))
    lines = time_by_line(timeline, track, from_ns, to_ns)
    lines[Cause.SYNC] = sync_lines(timeline, track, from_ns, to_ns)
    profile = replace(
        profile,
        track=track,
        work=None if work is None else work.take(work.start_ns >= from_ns),
        doubts=(*profile.doubts, *doubts),
        judged_ns=(from_ns, to_ns),
        operators=operators_in(timeline, from_ns, to_ns, steps),
        rank_steps=by_number,
        steps=steps or 0,
    )
    has_ledger = obstacle in (None, TOO_LITTLE)
    return replace(
        account,
        ledger=ledger if has_ledger else None,
        obstacle=obstacle,
        lines=lines,
        profile=profile,
    )


def _gpu_obstacle(account: Account, timeline: Timeline) -> str | None:
    work = account.profile.work
    if work is not None and timeline.graph_runtime and DeviceKind.KERNEL not in work.kind:
        return ONLY_COPIES.format(account.device)
    return TOO_LITTLE if work is not None and len(work) < FEWEST_ACTIVITIES else None


def _warm_up_steps(track: Track, ends_ns: Ints) -> int:
    """Leading steps that are slow for some other reason than their input."""
    own_ns = np.diff(ends_ns) - track.holds(Cause.INPUT).between(ends_ns[:-1], ends_ns[1:])
    slow = own_ns[: len(own_ns) // 2] > 2 * np.median(own_ns)
    return int(np.append(slow, False).argmin())


def _without_one_offs(track: Track, from_ns: int, to_ns: int, doubts: list[str]) -> Track:
    """With no steps to show what recurs, a stall that has few equals cannot be blamed."""
    idle = Track(track.edges_ns, np.isin(track.values, WORKING).astype(np.int64)).simplified()
    starts_ns, ends_ns, working = idle.pieces(from_ns, to_ns)
    starts_ns, ends_ns = starts_ns[working == 0], ends_ns[working == 0]
    lengths_ns = ends_ns - starts_ns
    ordered = np.sort(lengths_ns)
    equals = np.searchsorted(ordered, 2 * lengths_ns) - np.searchsorted(ordered, lengths_ns // 2)
    one_off = (lengths_ns > ONE_OFF_NS) & (equals < 4)
    if one_off.any():
        starts_ns, ends_ns = starts_ns[one_off], ends_ns[one_off]
        stalled = track.holds(*ONE_OFF_CAUSES, Cause.UNEXPLAINED).between(starts_ns, ends_ns)
        if stalled.sum() > 0.2 * (to_ns - from_ns):
            doubts.append(ONE_OFFS.format(stalled.sum() / (to_ns - from_ns)))
            return track.paint(starts_ns, ends_ns, Cause.UNEXPLAINED, ONE_OFF_CAUSES)
    return track
