from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

SLOWED = (Cause.DISPATCH, Cause.PYTHON, Cause.SYNC, Cause.QUEUED)
LEAST_TELLING_SHARE = 0.15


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
    # Tracebacks are taken inside operators, where on a CPU they can pass for computing.
    is_hidden = settings.anomaly_detection and not context.account.on_gpu
    slowed = () if is_hidden and context.share(*SLOWED) < LEAST_TELLING_SHARE else SLOWED
    return Claim(
        message,
        [advice],
        where,
        {
            "anomaly_detection": settings.anomaly_detection,
            "launch_blocking": settings.launch_blocking,
            "switch": settings.debug_switch,
        },
        {cause: context.share(cause) for cause in slowed},
        estimate=context.share(*slowed) or None,
        fixes=[] if (settings.debug_switch or "").startswith("jax") else ["debug=off"],
    )


RULE = Rule(
    "debug-mode",
    "running with a debug switch on",
    problem="A debugging switch slows every operator.",
    evidence="Anomaly detection, `CUDA_LAUNCH_BLOCKING`, forced eager mode or JAX's debug flags, "
    "read inside the running job, since a library may have set it. The loss is an estimate: all "
    "of the host's overhead.",
    remedy="Switch it off.",
    check=check,
)
