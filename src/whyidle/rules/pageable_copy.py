import numpy as np

from whyidle.account.lines import launching_lines
from whyidle.model.cause import Cause
from whyidle.model.timeline import DeviceKind
from whyidle.rules.common.input_work import pinning_advice
from whyidle.rules.common.rule import Claim, DeviceContext, Rule


def check(context: DeviceContext) -> Claim | None:
    if not context.is_eager:
        return None  # The others stage their copies in pinned memory of their own.
    work, track, timeline = context.profile.work, context.profile.track, context.timeline
    if work is None or track is None or timeline is None:
        return None
    is_pageable = np.array(["Pageable" in name for name in timeline.names], dtype=bool)
    copies = work.take(work.kind == DeviceKind.COPY)
    pageable = copies.take(is_pageable[copies.name])

    exposed = track.holds(Cause.COPY)
    all_ns = int(exposed.between(copies.start_ns, copies.end_ns).sum())
    pageable_ns = int(exposed.between(pageable.start_ns, pageable.end_ns).sum())
    share = context.share(Cause.COPY) * pageable_ns / max(all_ns, 1)
    lengths_ns = pageable.end_ns - pageable.start_ns
    # Copies of a few bytes take as long pinned as not.
    if not context.loses_real_time(share) or lengths_ns.max() < 20_000:
        return None
    lines = launching_lines(timeline, is_pageable[timeline.device.name])
    return Claim(
        "Copies of pageable memory hold the GPU up, and overlap no computing.",
        [
            pinning_advice(context),
            "whyidle.feed.Prefetch does both, and overlaps the copy with computing.",
        ],
        context.where(lines),
        {"copies": len(pageable), "longest_copy_ms": int(lengths_ns.max()) / 1e6},
        {Cause.COPY: share},
        fixes=["pin_memory=true"],
    )


RULE = Rule(
    "pageable-copy",
    "copying pageable memory",
    problem="Copies between the GPU and ordinary host memory are slow, and block the host.",
    evidence="Copies that the trace marks pageable, and that overlap no computing.",
    remedy="Pin the memory, and copy with `non_blocking=True`.",
    check=check,
)
