from whyidle.account.host import is_blocking
from whyidle.model.cause import Cause
from whyidle.rules.rule import Case, Claim, Rule


def check(case: Case) -> Claim | None:
    share, timeline = case.share(Cause.SYNC), case.timeline
    if timeline is None or not case.loses_real_time(share):
        return None
    blocking = is_blocking(timeline)
    device = timeline.device.take(timeline.device.launch >= 0)
    copies = device.take(blocking[device.launch])
    waited_ns = (timeline.host.end_ns - timeline.host.start_ns)[copies.launch]
    uploads = [row for row, name in enumerate(copies.name) if "HtoD" in timeline.names[name]]
    claim = Claim(
        "The host waits for the GPU, which then runs dry before new work arrives.",
        [
            "Keep values on the GPU, and read them later or once every many steps.",
            *["whyidle.feed.RunningMeans keeps metrics on the GPU."] * case.is_torch,
        ],
        case.where(case.lines(Cause.SYNC)),
        {"blocking_calls": int(blocking.sum())},
        {Cause.SYNC: share},
    )
    if case.is_torch and (
        waited_ns[uploads].sum()
        > (timeline.host.end_ns - timeline.host.start_ns)[blocking].sum() / 2
    ):
        claim.advice = ["The wait is in copies to the GPU. Pin them, and pass non_blocking=True."]
        claim.fixes = ["pin_memory=true"]
    return claim


RULE = Rule(
    "host-sync",
    "running dry after the host waits for it",
    problem="The host blocks on the GPU, in `.item()`, `.cpu()`, a copy or a print, and so loses "
    "its lead. The GPU then idles until new work is launched.",
    evidence="Idle time after a blocking call, up to the time that the call waited. The wait "
    "itself is no loss: the GPU was busy. A replay without the wait must be faster.",
    remedy="Read the value later, or once every many steps.",
    check=check,
    needs_replay=True,
)
