"""Finds the operations that a graph runs on the CPU while its GPU waits. Part of not-on-gpu."""

from collections import Counter

from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.timeline import MAIN_THREAD, HostKind
from whyidle.rules.common.rule import Claim, DeviceContext

# Every graph keeps its shapes and counters on the CPU.
SHORTEST_OPERATION_NS = 200_000
LEAST_SHARE = 0.2
MOST_NAMED = 3


def check(context: DeviceContext) -> Claim | None:
    account, timeline = context.account, context.timeline
    if not (account.on_gpu and timeline and timeline.graph_runtime and account.profile.track):
        return None
    host = timeline.host
    on_cpu = (host.kind == HostKind.OPERATOR) & (host.thread != MAIN_THREAD)
    long = host.take(on_cpu & (host.end_ns - host.start_ns >= SHORTEST_OPERATION_NS))
    waiting = account.profile.track.holds(Cause.DISPATCH)
    starts_ns, ends_ns, inside = Track.covering(long.start_ns, long.end_ns).pieces(
        *account.profile.judged_ns
    )
    all_ns = int(waiting.between(starts_ns, ends_ns).sum())
    part = int(waiting.between(starts_ns, ends_ns)[inside == 1].sum()) / max(all_ns, 1)
    share = part * context.share(Cause.DISPATCH)
    if share < LEAST_SHARE:
        return None
    by_name: Counter[str] = Counter()
    for name, ns in zip(long.name, waiting.between(long.start_ns, long.end_ns), strict=True):
        by_name[timeline.names[name]] += int(ns)
    names = ", ".join(name for name, ns in by_name.most_common(MOST_NAMED) if ns)
    return Claim(
        f"Part of the model runs on the CPU while the GPU waits: {names}.",
        [
            "Take these out of any CPU device scope, or use operations and types that have GPU "
            "kernels."
        ],
        [],
        {"cause": "operations-on-cpu", "operations": names},
        {Cause.DISPATCH: share},
    )
