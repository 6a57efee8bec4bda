from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.common.stalls import occurrences, stall

REMEDY = "Evaluate less often, on fewer samples, or from checkpoints in another process."
EACH_STEP = "predict() builds a data pipeline on every call. For one batch, use predict_on_batch()."


def check(context: DeviceContext) -> Claim | None:
    claim = stall(context, Cause.EVALUATION, "evaluations", REMEDY)
    if (
        claim
        and context.settings.trainer
        and claim.where
        and ".predict(" in (claim.where[0].code or "")
    ):
        steps = context.account.throughput.steady_steps or 0
        if (occurrences(context, Cause.EVALUATION) or 0) >= steps / 2:
            claim.message, claim.advice = "Each step waits for a prediction.", [EACH_STEP]
    return claim


RULE = Rule(
    "evaluation-stall",
    "evaluating",
    problem="Training waits while the model is evaluated.",
    evidence="Time between steps in which the model runs without gradients or in eval mode, with "
    "its loader. A teacher or frozen part that does so on every step does not count.",
    remedy=REMEDY,
    check=check,
)
