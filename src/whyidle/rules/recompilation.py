import re

from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.common.stalls import stall

REMEDY = (
    "Compile once, outside the loop, and give the model fewer shapes: pad to a multiple, or pass "
    "dynamic=True. TORCH_LOGS=recompiles shows what changed."
)
GRAPH_REMEDY = (
    "Build the compiled function or the graph once, outside the loop. Pass it arrays, not Python "
    "numbers, and pad them to a few shapes."
)


_ON_A_NUMBER = re.compile(r"== -?\d[\d.e+-]*\s*$")
_ON_A_RATE = re.compile(r"\blr\b|learning_rate")
_ON_A_SHAPE = re.compile(r"size|shape|stride|\blen\(")


def check(context: DeviceContext) -> Claim | None:
    remedy, guard = REMEDY if context.is_eager else GRAPH_REMEDY, context.settings.failed_guard
    if guard and _ON_A_RATE.search(guard):
        remedy = "Make the learning rate a tensor, as in lr=torch.tensor(1e-3)."
    elif guard and _ON_A_NUMBER.search(guard) and not _ON_A_SHAPE.search(guard):
        remedy = "Pass that number as a tensor, since the compiler takes it for a constant."
    claim = stall(context, Cause.COMPILE, "compiles after warm-up", remedy)
    if claim and guard:
        claim.message += f" The guard that failed: {guard.strip()}."
        claim.evidence["failed_guard"] = guard.strip()
    return claim


RULE = Rule(
    "recompilation",
    "compiling the model again",
    problem="The model is compiled or traced again after warm-up.",
    evidence="Compiles in three or more steps after warm-up. One or two are counted as warm-up.",
    remedy=f"In PyTorch: {REMEDY} In TensorFlow and JAX: {GRAPH_REMEDY}",
    check=check,
)
