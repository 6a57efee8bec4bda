import numpy as np

from whyidle.account.host import is_blocking
from whyidle.account.lines import lost_after_waits
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.timeline import Timeline
from whyidle.rules.common.input_work import pinning_advice
from whyidle.rules.common.rule import Claim, DeviceContext, Rule


def check(context: DeviceContext) -> Claim | None:
    share, timeline = context.share(Cause.SYNC), context.timeline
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
    "must be shorter.",
    remedy="Read the value later, or once every many steps.",
    check=check,
    needs_replay=True,
)
