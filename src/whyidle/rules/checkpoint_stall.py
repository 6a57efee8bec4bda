from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Rule
from whyidle.rules.common.stalls import stall

REMEDY = "Save less often, or copy the state and write it in the background."

RULE = Rule(
    "checkpoint-stall",
    "saving checkpoints",
    problem="Training waits while checkpoints are written.",
    evidence="Time in `torch.save` between steps, and stack samples in other code that saves. "
    "A save after the last step does not count.",
    remedy=REMEDY,
    check=lambda context: stall(context, Cause.CHECKPOINT, "saves", REMEDY),
)
