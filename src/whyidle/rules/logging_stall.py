from whyidle.model.cause import Cause
from whyidle.rules.rule import Case, Claim, Rule
from whyidle.rules.stalls import stall

REMEDY = "Log less often, or hand the writing to a background thread."
CALLBACK_REMEDY = "Do this less often, such as once an epoch, or hand it to a background thread."


def check(case: Case) -> Claim | None:
    if case.settings.keras:
        return stall(case, Cause.LOGGING, "callbacks and logging", CALLBACK_REMEDY)
    return stall(case, Cause.LOGGING, "logging", REMEDY)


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
