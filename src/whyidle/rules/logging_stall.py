from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.common.stalls import stall

REMEDY = "Log less often, or hand the writing to a background thread."
CALLBACK_REMEDY = "Do this less often, such as once an epoch, or hand it to a background thread."


def check(context: DeviceContext) -> Claim | None:
    if context.settings.trainer:
        return stall(context, Cause.LOGGING, "callbacks and logging", CALLBACK_REMEDY)
    return stall(context, Cause.LOGGING, "logging", REMEDY)


RULE = Rule(
    "logging-stall",
    "logging",
    problem="Training waits while metrics are written, sent or plotted.",
    evidence="Stack samples, over the whole run, in logging, tracking or plotting libraries, in "
    "functions named for logging, in Keras callbacks and session hooks, or on lines that print "
    "or write.",
    remedy=REMEDY,
    check=check,
)
