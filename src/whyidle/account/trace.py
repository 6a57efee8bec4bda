"""The accounts of a process known only from a trace."""

import numpy as np

from whyidle.account.cpu import cpu_track, runtime_track
from whyidle.account.gpu import device_marks, gpu_track
from whyidle.account.lines import (
    autograd_nodes,
    line_track,
    outermost_operators,
    sync_lines,
    time_by_line,
)
from whyidle.account.lockstep import meetings
from whyidle.account.purposes import purposes
from whyidle.account.result import Account, Meeting, Operators
from whyidle.account.track import Track, covered_ns, nesting_depth
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.ledger import Ledger
from whyidle.model.recording import Process
from whyidle.model.report import Throughput
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import (
    MAIN_THREAD,
    DeviceEvents,
    DeviceKind,
    HostEvents,
    HostKind,
    Timeline,
)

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
ONE_STEP = "The trace holds one step, and cannot show how long the GPU waits between steps."
ONE_OFFS = (
    "A few long, one-off stalls, as in a cold start, fill {:.0%} of the trace. They count as "
    "unexplained. Profile after some warm-up steps."
)


def trace_accounts(process: Process, timeline: Timeline, stacks: Stacks) -> list[Account]:
    marks_ns = _step_marks(timeline)
    known = _known_from_stacks(timeline, stacks)
    launches = np.isin(timeline.host.kind, (HostKind.LAUNCH, HostKind.GRAPH_LAUNCH))
    steps = Throughput(steps=len(marks_ns) - 1 if len(marks_ns) else None)
    if len(timeline.device):
        lost = launches.any() and np.isin(timeline.device.kind, (DeviceKind.COPY, DeviceKind.FILL))
        return [
            _gpu_account(process, timeline, index, marks_ns, known, bool(np.all(lost)))
            for index in np.unique(timeline.device.device).tolist()
        ]
    if launches.any() or (timeline.host.kind == HostKind.COPY).any():
        return [Account(process, "", steps, obstacle=NO_KERNELS)]
    if timeline.gpus or not (timeline.host.kind == HostKind.OPERATOR).any():
        return [Account(process, "", steps, obstacle=HOST_ONLY)]
    account = Account(process, "cpu", steps)
    track = (
        runtime_track(timeline, known, ABSENT)
        if timeline.graph_runtime
        else cpu_track(timeline, known)
    )
    span = (int(timeline.host.start_ns.min()), int(timeline.host.end_ns.max()))
    if len(marks_ns):
        span = (int(marks_ns[0]), int(marks_ns[-1]))
    account.activity_ns = track.totals_ns(*span).get(Cause.COMPUTE)
    account.activity_span_ns = span[1] - span[0]
    account.meetings = _meetings(
        timeline, timeline.host, track, marks_ns if len(marks_ns) else np.array(span)
    )
    _judge(account, timeline, track, span, marks_ns)
    return [account]


def _step_marks(timeline: Timeline) -> Ints:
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


def _meetings(
    timeline: Timeline, events: DeviceEvents | HostEvents, track: Track, edges_ns: Ints
) -> dict[int, Meeting]:
    """Steps go by the profiler's numbers, which all ranks share. With none, the trace is one."""
    markers = timeline.host.name[timeline.host.kind == HostKind.STEP]
    digits = timeline.names[markers[0]].rpartition("#")[2] if len(markers) else ""
    first = int(digits[:9]) if digits.isdecimal() else 0
    return meetings(
        events, track, first + np.arange(len(edges_ns) - 1), edges_ns[:-1], edges_ns[1:]
    )


def _known_from_stacks(timeline: Timeline, stacks: Stacks) -> Track:
    lines, host = line_track(timeline), timeline.host
    updates = host.take((host.kind == HostKind.OPTIMIZER) & (host.thread == MAIN_THREAD))
    in_updates = np.unique(lines.at(updates.start_ns)).tolist()
    training = {node for stack in in_updates for node in stacks.nodes(stack)}
    return Track(lines.edges_ns, purposes(stacks, training, set())[lines.values]).simplified()


def describe_gpu(account: Account, timeline: Timeline, index: int) -> DeviceEvents:
    work = timeline.device.take(timeline.device.device == index)
    account.name = next((gpu.name for gpu in timeline.gpus if gpu.index == index), account.name)
    account.activity_ns = covered_ns(work.start_ns, work.end_ns)
    account.activity_span_ns = int(work.end_ns.max() - work.start_ns[0])
    return work


def _gpu_account(
    process: Process, timeline: Timeline, index: int, marks_ns: Ints, known: Track, lost: bool
) -> Account:
    steps = Throughput(steps=len(marks_ns) - 1 if len(marks_ns) else None)
    account = Account(process, f"cuda:{index}", steps)
    work = describe_gpu(account, timeline, index)
    track = gpu_track(account, timeline, work, known)
    span = (int(work.start_ns[0]), int(work.end_ns.max()))
    ends_ns = device_marks(timeline, work, marks_ns)
    account.meetings = _meetings(
        timeline, work, track, ends_ns if len(marks_ns) else np.array(span)
    )
    if len(marks_ns) == 2:
        # One step has no neighbour to be timed against, so take the longer of its two sides.
        ends_ns = np.array([0, max(marks_ns[1] - marks_ns[0], ends_ns[1] - ends_ns[0])])
    _judge(account, timeline, track, span, ends_ns)
    account.work = work.take(work.start_ns >= account.judged_ns[0])
    if timeline.graph_runtime and len(marks_ns) == 2:
        account.doubts.append(ONE_STEP)
    if lost:
        account.obstacle = NO_KERNELS
    elif timeline.graph_runtime and not (work.kind == DeviceKind.KERNEL).any():
        account.ledger, account.obstacle = None, ONLY_COPIES.format(account.device)
    elif len(work) < FEWEST_ACTIVITIES:
        account.obstacle = "The trace holds too little GPU work to judge. Profile whole steps."
    return account


def _judge(
    account: Account, timeline: Timeline, track: Track, span: tuple[int, int], ends_ns: Ints
) -> None:
    from_ns, to_ns = span
    lengths_ns = np.diff(ends_ns)
    steps = len(lengths_ns) or None
    if len(lengths_ns) > 2:
        warm_up = _warm_up_steps(track, ends_ns)
        if warm_up:
            from_ns, steps = int(ends_ns[warm_up]), len(lengths_ns) - warm_up
            account.throughput.warmup_s = (from_ns - span[0]) / 1e9
        # The first step's wait for its batch came before any device work, and is missing.
        lengths_ns = lengths_ns[max(warm_up, 1) :]
    elif len(lengths_ns) == 2:
        lengths_ns = lengths_ns[1:]
    if len(lengths_ns) and lengths_ns.sum() > 0:
        account.throughput.step_ms = float(lengths_ns.mean()) / 1e6
        account.throughput.steady_steps, account.steps_ns = len(lengths_ns), lengths_ns
    if to_ns <= from_ns:
        account.obstacle = "The trace covers no time. Profile whole steps."
        return
    if len(ends_ns) <= 3:
        track = _without_one_offs(account, track, from_ns, to_ns)
    causes_ns = {Cause(cause): ns for cause, ns in track.totals_ns(from_ns, to_ns).items()}
    account.ledger = Ledger(to_ns - from_ns, causes_ns, "trace")
    account.profiled, account.track, account.judged_ns = True, track, (from_ns, to_ns)
    account.lines = time_by_line(timeline, track, from_ns, to_ns)
    account.lines[Cause.SYNC] = sync_lines(timeline, track, from_ns, to_ns)
    backward = autograd_nodes(timeline, from_ns, to_ns)
    account.operators = Operators(*outermost_operators(timeline, from_ns, to_ns), backward, steps)


def _warm_up_steps(track: Track, ends_ns: Ints) -> int:
    """Leading steps that are slow for some other reason than their input."""
    own_ns = np.diff(ends_ns) - track.holds(Cause.INPUT).between(ends_ns[:-1], ends_ns[1:])
    slow = own_ns[: len(own_ns) // 2] > 2 * np.median(own_ns)
    return int(np.append(slow, False).argmin())


def _without_one_offs(account: Account, track: Track, from_ns: int, to_ns: int) -> Track:
    """With no steps to show what recurs, a stall that has few equals cannot be blamed."""
    idle = Track(track.edges_ns, np.isin(track.values, WORKING).astype(np.int64)).simplified()
    starts_ns, ends_ns, working = idle.pieces(from_ns, to_ns)
    starts_ns, ends_ns = starts_ns[working == 0], ends_ns[working == 0]
    lengths_ns = ends_ns - starts_ns
    ordered = np.sort(lengths_ns)
    equals = np.searchsorted(ordered, 2 * lengths_ns) - np.searchsorted(ordered, lengths_ns // 2)
    one_off = (lengths_ns > ONE_OFF_NS) & (equals < 4)
    if account.on_gpu and one_off.any():
        starts_ns, ends_ns = starts_ns[one_off], ends_ns[one_off]
        stalled = track.holds(*ONE_OFF_CAUSES, Cause.UNEXPLAINED).between(starts_ns, ends_ns)
        if stalled.sum() > 0.2 * (to_ns - from_ns):
            account.doubts.append(ONE_OFFS.format(stalled.sum() / (to_ns - from_ns)))
            return track.paint(starts_ns, ends_ns, Cause.UNEXPLAINED, ONE_OFF_CAUSES)
    return track
