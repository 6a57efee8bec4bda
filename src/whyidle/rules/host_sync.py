import numpy as np

from whyidle.account.host import is_blocking
from whyidle.account.lines import lost_after_waits, reads_by_line, time_by_line
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT
from whyidle.model.timeline import Timeline
from whyidle.rules.common.input_work import pinning_advice
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

MANY_READS = 20  # By one line, in a step.


def check(context: DeviceContext) -> Claim | None:
    share, timeline = context.share(Cause.SYNC), context.timeline
    if timeline is not None and (claim := _of_many_reads(context, timeline)):
        return claim
    if timeline is None or not context.loses_real_time(share):
        return None
    blocking = is_blocking(timeline)
    claim = Claim(
        "The CPU waits for the GPU, which is then idle until new work is launched.",
        [
            "Keep values on the GPU, and read them later or once every many steps.",
            *["whyidle.feed.RunningMeans keeps metrics on the GPU."] * context.is_eager,
        ],
        context.where(context.lines(Cause.SYNC)),
        {"blocking_calls": int(blocking.sum())},
        {Cause.SYNC: share},
    )
    if context.is_eager and _mostly_follows_uploads(context, timeline):
        claim.advice = [f"The wait is in copies to the GPU. {pinning_advice(context)}"]
        claim.fixes = ["pin_memory=true"]
    elif context.control("loss_check") and any(
        n.file.endswith("/trainer.py") for n in claim.where[:1]
    ):
        option = context.phrase("loss_check=false", "")
        claim.advice.insert(0, f"The Trainer reads each loss to check it. Stop that with {option}.")
    return claim


def _of_many_reads(context: DeviceContext, timeline: Timeline) -> Claim | None:
    """Frequent reads leave the GPU no queue to lose, so their own time is the loss."""
    operators, track = context.profile.operators, context.profile.host_track
    if operators is None or track is None or not (operators.steps and len(operators.events)):
        return None
    period_ns = int(operators.events.start_ns[0]), int(operators.events.end_ns.max())
    counts = {n: each / operators.steps for n, each in reads_by_line(timeline, *period_ns).items()}
    counts = {
        stack: each for stack, each in counts.items() if each >= MANY_READS and stack != ABSENT
    }
    if not counts:
        return None
    # The lines beside them in their loop could not run ahead either.
    stacks = context.recording.stacks
    bodies = {stacks.node_parent[each] for each in counts if stacks.node_parent[each] != ABSENT}
    takes = {each: context.share(each) for each in (Cause.SYNC, Cause.COPY)}
    for cause, lines in time_by_line(timeline, track, *period_ns).items():
        own_ns = sum(
            ns for n, ns in lines.items() if n in counts or stacks.node_parent[n] in bodies
        )
        if cause in (Cause.DISPATCH, Cause.PYTHON) and own_ns:
            takes[cause] = context.share(cause) * own_ns / sum(lines.values())
    if not context.loses_real_time(sum(takes.values())):
        return None
    return Claim(
        f"The CPU reads {sum(counts.values()):,.0f} values from the GPU in each step, one at a "
        "time, and waits for each.",
        ["Keep them as tensors on the GPU. Passing one as a number, as in alpha=, reads it too."],
        context.where(counts),
        {"reads_per_step": round(sum(counts.values()))},
        takes,
    )


def _mostly_follows_uploads(context: DeviceContext, timeline: Timeline) -> bool:
    """A blocking `to(device)` is a copy and then a wait for the stream, inside one operator."""
    assert context.profile.track is not None
    host, device = timeline.host, timeline.device
    waits, lost_ns = lost_after_waits(timeline, context.profile.track, *context.profile.judged_ns)
    is_upload = np.array(["HtoD" in name for name in timeline.names], dtype=bool)
    uploads_ns = np.sort(
        host.start_ns[device.launch[is_upload[device.name] & (device.launch >= 0)]]
    )
    is_copying = np.array([name == "aten::copy_" for name in timeline.names], dtype=bool)
    copying = host.take(is_copying[host.name])
    uploading = copying.take(
        np.searchsorted(uploads_ns, copying.end_ns) > np.searchsorted(uploads_ns, copying.start_ns)
    )
    inside = Track.covering(uploading.start_ns, uploading.end_ns).at(host.start_ns[waits]) == 1
    in_uploads = inside | np.isin(host.start_ns[waits], uploads_ns)
    return bool(lost_ns[in_uploads].sum() > lost_ns.sum() / 2)


RULE = Rule(
    "host-sync",
    "recovering from CPU–GPU synchronisation",
    problem="The host blocks on the GPU, in `.item()`, `.cpu()`, a copy or a print, until its "
    "queue is empty. The GPU then idles until new work is launched.",
    evidence="Idle time after a blocking call, up to the time that the call waited. The wait "
    "itself is no loss: the GPU was busy. The recorded timeline, simulated without the wait, "
    "must be shorter. Or a line reads 20 values or more in each step.",
    remedy="Read the value later, or once every many steps.",
    check=check,
    needs_replay=True,
)
