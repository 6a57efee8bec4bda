"""Asks a running job for the variables that tell its batch size, its rates and its length."""

from whyidle.model.plan import Block
from whyidle.model.terms import JobTerms
from whyidle.model.trial import BlockResult
from whyidle.tune.examination import Examination
from whyidle.tune.runner import Runner

# A counter of updates grows by these between readings, unless an epoch ends there.
READING_CALLS = (1, 2, 2)


def read_terms(runner: Runner, examined: Examination) -> tuple[list[BlockResult], JobTerms]:
    setup, reader = examined.baseline.setup, examined.terms_reader
    is_too_short = runner.calls_in_a_start(setup) < 2 * sum(READING_CALLS)
    if examined.diagnosis.result.inference or is_too_short:
        return [], JobTerms()
    runner.make_room(setup, sum(READING_CALLS))
    orders = (Block(0, calls, variables=reader.wanted) for calls in READING_CALLS)
    readings = [runner.run(setup, each).result for each in orders]
    return readings, reader.read(readings)
