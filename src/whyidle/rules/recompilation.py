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


def check(context: DeviceContext) -> Claim | None:
    return stall(
        context,
        Cause.COMPILE,
        "compiles after warm-up",
        REMEDY if context.is_eager else GRAPH_REMEDY,
    )


RULE = Rule(
    "recompilation",
    "compiling the model again",
    problem="The model is compiled or traced again after warm-up.",
    evidence="Compiles in three or more steps after warm-up. One or two are counted as warm-up.",
    remedy=f"In PyTorch: {REMEDY} In TensorFlow and JAX: {GRAPH_REMEDY}",
    check=check,
)
