from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

LEAST_COMPUTE = 0.5
# Attention is a quarter to a half of a transformer's step, and fusing about halves that.
USUAL_SAVING, MOST_SAVING = 0.15, 0.5


def check(context: DeviceContext) -> Claim | None:
    computing, run = context.share(Cause.COMPUTE), context.run
    if not (run and context.settings.unfused_attention) or computing < LEAST_COMPUTE:
        return None
    how = context.phrase("attention=sdpa", 'attn_implementation="sdpa" where the model is loaded')
    return Claim(
        "The model computes attention in separate operators, which write out every score.",
        [f"Unless you need the attention weights, fuse it: {how}."],
        context.place_of("attention=sdpa") or context.model_call(),
        {},
        estimate=USUAL_SAVING * computing,
        needless_share=MOST_SAVING * computing,
        fixes=["attention=sdpa"],
    )


RULE = Rule(
    "unfused-attention",
    "computing attention unfused",
    problem="The device is busy, but with eager attention where a fused kernel would do.",
    evidence="It computes for half of the step or more, in a model of transformers that supports "
    "SDPA and is set to eager attention. The loss is an estimate.",
    remedy="Load the model with SDPA.",
    check=check,
)
