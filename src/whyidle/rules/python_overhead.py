from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.service_wait import sleeps

# Trainers and the framework have Python of their own, spread thin, that no one line can cure.
LEAST_SHARE = 0.15


def check(context: DeviceContext) -> Claim | None:
    share, lines = context.share(Cause.PYTHON), context.lines(Cause.PYTHON)
    running = {n: ns for n, ns in lines.items() if not sleeps(context.recording.stacks.walk(n))}
    if all_ns := sum(lines.values()):
        share = min(share, context.account.share(Cause.PYTHON) * sum(running.values()) / all_ns)
    if share < LEAST_SHARE:
        return None
    where = context.where(running)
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
