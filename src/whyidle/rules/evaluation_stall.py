from whyidle.model.cause import Cause
from whyidle.rules.rule import Rule
from whyidle.rules.stalls import stall

REMEDY = "Evaluate less often, on fewer samples, or from checkpoints in another process."

RULE = Rule(
    "evaluation-stall",
    "evaluating",
    problem="Training waits while the model is evaluated.",
    evidence="Time between steps in which the model runs without gradients or in eval mode, with "
    "its loader. A teacher or frozen part that does so on every step does not count.",
    remedy=REMEDY,
    check=lambda case: stall(case, Cause.EVALUATION, "evaluations", REMEDY),
)
