"""Divides a device's computing among modules, operators and passes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from whyidle.account.lines import operators_in
from whyidle.account.result import Account, LineWeights, Operators
from whyidle.account.track import Track, sum_by
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.report import Share
from whyidle.model.timeline import MAIN_THREAD, DeviceKind, HostEvents, HostKind, Timeline

MOST_SHARES = 40
LONGEST_NAME = 120
PASSES = ("forward", "backward", "optimizer")
OPTIMIZER, OUTSIDE, OTHERS = "(optimizer)", "(outside any module)", "(others)"

RECOMPUTATION = "(recomputation)"


class Breakdown(NamedTuple):
    modules: list[Share]
    operators: list[Share]
    passes_ms: dict[str, float] | None
    lines_ms: LineWeights


def breakdown_of(account: Account, timeline: Timeline, compute_ms: float) -> Breakdown | None:
    """The profiled steps give the proportions of `compute_ms`."""
    modules = timeline.modules
    # Only in its traced steps does a live run know its lines. A compiled model has no modules.
    traced = modules or (timeline.lines if account.process.run else None)
    period_ns = tuple(traced.start_ns[[0, -1]].tolist()) if traced else account.profile.judged_ns
    at_ns, took_ns, names = _work(account, timeline, bool(traced), *period_ns)
    if not took_ns.sum():
        return None
    scale = compute_ms / int(took_ns.sum())

    def shares(keys: Ints, labels: list[tuple[str, str | None]]) -> list[Share]:
        totals: Counter[tuple[str, str | None]] = Counter()
        for key, ns in sum_by(keys, took_ns).items():
            totals[labels[key]] += ns
        ranked = totals.most_common()
        if rest := ranked[MOST_SHARES:]:
            ranked[MOST_SHARES:] = [((OTHERS, None), sum(ns for _, ns in rest))]
        return [Share(name, round(ns * scale, 4), kind) for (name, kind), ns in ranked]

    labels: list[tuple[str, str | None]] = [(_plain(each), None) for each in timeline.names]
    labels += [(RECOMPUTATION, None), (OTHERS, None)]
    if timeline.graph_runtime:
        return Breakdown([], shares(names, labels), None, {})
    operators, host = (
        operators_in(timeline, int(at_ns.min()) - 10**10, int(at_ns.max()) + 1, None),
        timeline.host,
    )
    nodes, forward = _holding(operators.backward, at_ns), _holding(operators.events, at_ns)
    # A backward pass is counted with the operator that it differentiates.
    owners = np.where(nodes == ABSENT, forward, np.append(operators.owners(), ABSENT)[nodes])
    names = np.where(nodes == ABSENT, names, np.append(operators.backward.name, ABSENT)[nodes])
    names = np.where(owners == ABSENT, names, np.append(operators.events.name, ABSENT)[owners])
    is_recomputed = _recomputation(timeline, operators).at(at_ns) == 1
    names = np.where(is_recomputed, len(labels) - 2, names)
    updates = host.take(host.kind == HostKind.OPTIMIZER)
    in_update = Track.covering(updates.start_ns, updates.end_ns).at(at_ns) == 1
    passes = np.where(nodes != ABSENT, 1, np.where(in_update, 2, 0))
    passes_ms = {PASSES[n]: round(ns * scale, 4) for n, ns in sum_by(passes, took_ns).items()}
    known_passes = passes_ms if len(operators.events) else None
    stacks = np.array([*operators.stacks, ABSENT])[np.where(is_recomputed, ABSENT, owners)]
    lines_ms = {n: ns * scale for n, ns in sum_by(stacks, took_ns).items() if n != ABSENT}
    if modules is None:
        return Breakdown([], shares(names, labels), known_passes, lines_ms)
    running = Track.of(modules.start_ns, modules.running).at(operators.events.start_ns)
    keys = np.where(passes == 2, len(modules.names), np.append(running, ABSENT)[owners])
    keys[is_recomputed] = len(modules.names) + 1
    described = [
        *zip(modules.names, modules.kinds, strict=True),
        (OPTIMIZER, None),
        (RECOMPUTATION, None),
        (OUTSIDE, None),
    ]
    return Breakdown(shares(keys, described), shares(names, labels), known_passes, lines_ms)


def _recomputation(timeline: Timeline, operators: Operators) -> Track:
    """Return when the backward pass ran a forward one: those operators record gradients."""
    called_ns = np.array(timeline.modules.recomputed_ns if timeline.modules else [], np.int64)
    rows, host = np.unique(_holding(operators.backward, called_ns)), timeline.host
    nodes = operators.backward.take(rows[rows != ABSENT])
    is_forward = np.array([each.startswith("aten::") for each in timeline.names])[host.name]
    inside = Track.covering(nodes.start_ns, nodes.end_ns).at(host.start_ns) == 1
    again = host.take(inside & is_forward & (host.sequence != ABSENT))
    return Track.covering(again.start_ns, again.end_ns)


def _work(
    account: Account, timeline: Timeline, is_traced: bool, from_ns: int, to_ns: int
) -> tuple[Ints, Ints, Ints]:
    """When the host started each piece of computing, its length, and its name if it has one."""
    host, track, work = timeline.host, account.profile.track, account.profile.work
    assert track is not None
    if work is not None:
        if is_traced:
            work = timeline.device.take(
                timeline.device.device == int(account.device.partition(":")[2])
            )
        work = work.take(np.isin(work.kind, (DeviceKind.KERNEL, DeviceKind.FILL)))
        at_ns = np.where(
            work.launch == ABSENT, work.start_ns, np.append(host.start_ns, 0)[work.launch]
        )
        inside = (at_ns >= from_ns) & (at_ns < to_ns) if is_traced else np.ones(len(work), bool)
        return at_ns[inside], (work.end_ns - work.start_ns)[inside], work.name[inside]
    if timeline.graph_runtime:
        own = host.take((host.thread != MAIN_THREAD) & (host.kind == HostKind.OPERATOR))
        return own.start_ns, own.end_ns - own.start_ns, own.name
    starts_ns, ends_ns, causes = track.pieces(from_ns, to_ns)
    computes = causes == Cause.COMPUTE
    return starts_ns[computes], (ends_ns - starts_ns)[computes], np.full(computes.sum(), ABSENT)


def _holding(events: HostEvents, times_ns: Ints) -> Ints:
    """For each time, the latest event that began before it, if that has not ended."""
    rows = np.searchsorted(events.start_ns, times_ns, "right") - 1
    return np.where(times_ns < np.append(events.end_ns, 0)[rows], rows, ABSENT)


def _plain(name: str) -> str:
    return name.removeprefix("autograd::engine::evaluate_function: ")[:LONGEST_NAME]
