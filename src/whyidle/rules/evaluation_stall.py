from whyidle.model.cause import Cause
from whyidle.rules.rule import Case, Claim, Rule
from whyidle.rules.stalls import occurrences, stall

REMEDY = "Evaluate less often, on fewer samples, or from checkpoints in another process."
EACH_STEP = "predict() builds a data pipeline on every call. For one batch, use predict_on_batch()."


def check(case: Case) -> Claim | None:
    claim = stall(case, Cause.EVALUATION, "evaluations", REMEDY)
    if claim and case.settings.keras and claim.where and ".predict(" in (claim.where[0].code or ""):
        steps = case.account.throughput.steady_steps or 0
        if (occurrences(case, Cause.EVALUATION) or 0) >= steps / 2:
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
