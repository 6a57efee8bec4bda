from whyidle.model.cause import Cause
from whyidle.rules.rule import Rule
from whyidle.rules.stalls import stall

REMEDY = "Log less often, or hand the writing to a background thread."

RULE = Rule(
    "logging-stall",
    "logging",
    problem="Training waits while metrics are written, sent or plotted.",
    evidence="Stack samples, over the whole run, in logging, tracking or plotting libraries, in "
    "functions named for logging, or on lines that print or write.",
    remedy=REMEDY,
    check=lambda case: stall(case, Cause.LOGGING, "logging", REMEDY),
)
