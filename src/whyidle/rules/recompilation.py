from whyidle.model.cause import Cause
from whyidle.rules.rule import Case, Claim, Rule
from whyidle.rules.stalls import stall

REMEDY = (
    "Compile once, outside the loop, and give the model fewer shapes: pad to a multiple, or pass "
    "dynamic=True. TORCH_LOGS=recompiles shows what changed."
)


def check(case: Case) -> Claim | None:
    return stall(case, Cause.COMPILE, "compiles after warm-up", REMEDY)


RULE = Rule(
    "recompilation",
    "compiling the model again",
    problem="The model is compiled or traced again after warm-up.",
    evidence="Compiles in three or more steps after warm-up. One or two are counted as warm-up.",
    remedy=REMEDY,
    check=check,
)
