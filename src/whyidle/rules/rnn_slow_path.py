from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

# The fused kernel removes most of the small launches, and none of the arithmetic.
RECOVERABLE = 0.5


def check(context: DeviceContext) -> Claim | None:
    layers = context.settings.slow_layers
    if not layers:
        return None
    first = layers[0]
    settings = " and ".join(first.settings)
    others = f" So do the settings of {len(layers) - 1} more." * (len(layers) > 1)
    message = (
        f"In the {first.kind} layer {first.name!r}, {settings} rules out cuDNN's fused kernel, "
        f"so each time step is launched by itself.{others}"
    )
    if not context.account.on_gpu:
        message += " That costs time on a GPU; this run, on the CPU, cannot show how much."
    advice = f"Do without {settings}, if the model allows. It changes the model, so check the loss."
    if settings.startswith("recurrent_dropout"):
        advice += " A Dropout layer before or after it keeps the fast path."
    lost = context.share(Cause.DISPATCH, Cause.QUEUED) if context.account.on_gpu else 0
    return Claim(
        message,
        [advice],
        [place for layer in layers[:3] for place in context.setting(layer.built_at)],
        {"layer": first.name, "settings": ", ".join(first.settings), "layers": len(layers)},
        estimate=RECOVERABLE * lost or None,
    )


RULE = Rule(
    "rnn-slow-path",
    "in a recurrent layer that cannot use cuDNN",
    problem="A Keras LSTM or GRU silently falls back from cuDNN's one kernel to many small ones.",
    evidence="The layer has recurrent dropout, another activation than tanh and sigmoid, no bias, "
    "`unroll=True`, `reset_after=False` or `use_cudnn=False`. The loss is an estimate on a GPU, "
    "and absent on a CPU.",
    remedy="Change the setting. That changes the model, so `tune` never does it.",
    check=check,
    outranks=("launch-bound",),
)
