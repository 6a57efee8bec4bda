import numpy as np

from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

SLOWED = (Cause.DISPATCH, Cause.PYTHON, Cause.SYNC, Cause.QUEUED)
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
        overhead = max(overhead, _anomaly_share(context))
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

    Each autograd node costs one traceback. That is nearly all that the quickest operator does.
    """
    operators, timeline = context.profile.operators, context.timeline
    if operators is None or timeline is None or not len(operators.backward):
        return 0
    forward, backward, host = operators.events, operators.backward, timeline.host
    nodes = np.bincount(operators.owners() + 1, minlength=len(forward) + 1)[1:]
    forward_ns, has_nodes = forward.end_ns - forward.start_ns, nodes > 0
    traceback_ns = min(
        (
            float(np.median((forward_ns / nodes.clip(1))[has_nodes & (forward.name == name)]))
            for name in set(forward.name[has_nodes].tolist())
        ),
        default=0,
    )
    checks = host.take(np.isin(timeline.names, NAN_CHECKS)[host.name])
    in_backward = Track.covering(backward.start_ns, backward.end_ns).at(checks.start_ns) == 1
    lost_ns = traceback_ns * nodes.sum() + (checks.end_ns - checks.start_ns)[in_backward].sum()
    all_ns = forward_ns.sum() + (backward.end_ns - backward.start_ns).sum()
    return min(float(lost_ns / all_ns), 1) * context.share(Cause.COMPUTE, *SLOWED)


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
