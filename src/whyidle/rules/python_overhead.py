from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

# Trainers and the framework have Python of their own, spread thin, that no one line can cure.
LEAST_SHARE = 0.15


def check(context: DeviceContext) -> Claim | None:
    share = context.share(Cause.PYTHON)
    if share < LEAST_SHARE:
        return None
    where = context.where(context.lines(Cause.PYTHON))
    hint = "To see the line, use whyidle run" + ", or profile with_stack=True" * context.is_eager
    if not where and context.run and context.profile.operators:
        return None  # Lines were traced, and none of the job's holds the time.
    advice = "Vectorise the line, cache its result, or take it out of the step."
    return Claim(
        "Python runs between operators while the device has nothing to do.",
        [advice if where else f"{hint}."],
        where,
        {},
        {Cause.PYTHON: share},
    )


RULE = Rule(
    "python-overhead",
    "running Python between operators",
    problem="Python code inside the step leaves the device with nothing to do.",
    evidence="At least 15% of the step lies between operators, beyond the fixed cost of calling "
    "them, and is not input, logging or saving.",
    remedy="Vectorise the line, cache its result, or take it out of the step.",
    check=check,
)
