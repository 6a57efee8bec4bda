import numpy as np

from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

SLOWED = (Cause.DISPATCH, Cause.PYTHON, Cause.SYNC, Cause.QUEUED)
LARGEST_SHARE = 0.9
DEEPEST_RATIO = 3  # Of a usual traceback's cost to the shortest one's.
NAN_CHECKS = ("aten::isnan", "aten::_is_any_true")


def check(context: DeviceContext) -> Claim | None:
    settings = context.settings
    if settings.anomaly_detection:
        message = "Anomaly detection is on: it records a traceback for every operator."
        advice = "Switch it off: remove torch.autograd's set_detect_anomaly or detect_anomaly."
        where = context.setting(settings.anomaly_detection_at)
        if len(where) > 1:  # A library has switched it on.
            advice = f"Switch it off, with {context.phrase('debug=off', 'the option that set it')}."
    elif settings.launch_blocking:
        message = "CUDA_LAUNCH_BLOCKING=1 makes the CPU wait for every kernel."
        advice, where = "Unset it.", []
    elif settings.debug_switch:
        effect = (
            "checks every result"
            if "debug" in settings.debug_switch
            else "keeps the step from being compiled"
        )
        message = f"{settings.debug_switch} is on: it {effect}."
        advice, where = "Switch it off.", context.setting(settings.debug_switch_at)
    else:
        return None
    overhead = context.share(*SLOWED)
    if settings.anomaly_detection and not context.account.on_gpu:
        # Freeing the tracebacks and acting on the checks comes between the operators.
        overhead = min(max(overhead, _anomaly_share(context) + overhead / 2), LARGEST_SHARE)
    return Claim(
        message,
        [advice],
        where,
        {
            "anomaly_detection": settings.anomaly_detection,
            "launch_blocking": settings.launch_blocking,
            "switch": settings.debug_switch,
        },
        {cause: context.share(cause) for cause in SLOWED},
        estimate=overhead or None,
        fixes=[] if (settings.debug_switch or "").startswith("jax") else ["debug=off"],
    )


def _anomaly_share(context: DeviceContext) -> float:
    """Return the share of a CPU's step in tracebacks and NaN checks, which pass for computing.

    Each autograd node costs one traceback. That is nearly all that the quickest operators do.
    """
    run, timeline, (from_ns, to_ns) = context.run, context.timeline, context.profile.judged_ns
    if run is None or timeline is None or not context.profile.steps:
        return 0
    host = timeline.host.take((timeline.host.start_ns >= from_ns) & (timeline.host.end_ns <= to_ns))
    took_ns, is_check = host.end_ns - host.start_ns, np.isin(timeline.names, NAN_CHECKS)[host.name]
    is_node = np.char.startswith(timeline.names, "autograd::")[host.name]
    is_node &= host.sequence != ABSENT
    in_backward = (
        Track.covering(host.start_ns[is_node], host.end_ns[is_node]).at(host.start_ns) == 1
    )
    makes_node = ~in_backward & np.isin(host.sequence, host.sequence[is_node])
    # Of the operators that share a number, the last has made the node.
    rows = list({host.sequence[row]: row for row in np.flatnonzero(makes_node)}.values())
    if not rows:
        return 0
    traceback_ns = min(np.quantile(took_ns[rows], 0.25), DEEPEST_RATIO * took_ns[rows].min())
    lost_ns = traceback_ns * len(rows) + took_ns[in_backward & is_check].sum()
    steps = run.steps.take((run.steps.start_ns >= from_ns) & (run.steps.end_ns <= to_ns))
    share = lost_ns / len(steps) / np.median(steps.end_ns - steps.start_ns)
    return min(float(share), context.share(Cause.COMPUTE))


RULE = Rule(
    "debug-mode",
    "running with a debug switch on",
    problem="A debugging switch slows every operator.",
    evidence="Anomaly detection, `CUDA_LAUNCH_BLOCKING`, forced eager mode or JAX's debug flags, "
    "read inside the running job, since a library may have set it. The loss is an estimate: all "
    "of the host's overhead or, on a CPU, the time of the tracebacks and the NaN checks.",
    remedy="Switch it off.",
    check=check,
)
