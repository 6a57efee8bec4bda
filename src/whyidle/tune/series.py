"""Doubles a number of workers or a batch size while that pays, and picks the values to prove."""

import bisect
from collections.abc import Iterator

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Setup
from whyidle.tune import memory
from whyidle.tune.evaluation import Evaluation
from whyidle.tune.examination import Entry, Examination

DOUBLING_PAYS = 1.1
MOST_DOUBLINGS = 11
MOST_WORKERS = 32
# A step's fixed cost is less than a plain step. In one this much longer, little is left to spread.
LONGEST_STEP = 6
STILL_WAITING_SHARE = 0.1
# A screening cannot tell these apart, so they are raced.
CLOSE_BEHIND = 0.75
RACED, RACE_ROUNDS, RACE_SHARE_OF_BUDGET = 3, 8, 0.05
AS_GOOD = 0.96
NEARLY_AS_FAST = 0.9  # A larger batch is a larger risk, so it must gain more.
# A screening is noisy, so a fix with a reason behind it gets the benefit of the doubt.
WORTH_PROVING = {"finding": 0.75, "user": 0.75, "guess": 0.9}
WORTH_STARTS = {"finding": 0.9, "user": 0.8, "guess": 1.06}


def doubled(name: str, entries: list[Entry], examined: Examination) -> Setup | None:
    """Return twice the last value, if it may pay and fits the memory of the host or the GPU."""
    last, ratios = entries[-1], [1, *(each.ratio for each in entries)]
    if last.is_out or len(entries) >= MOST_DOUBLINGS:
        return None
    value, run = 2 * int(last.change.fixes[name]), last.screening[-1][1]
    if not FIXES[name].resizes_batches:
        pays = ratios[-1] >= DOUBLING_PAYS * ratios[-2]
        waits = run.result.timed.input_ns > STILL_WAITING_SHARE * run.result.took_ns
        fits = value <= MOST_WORKERS and (waits or run.result.graph_runtime)
    else:
        # One noisy screening looks like a plateau, so it takes two to end the curve.
        pays = max(ratios[-2:]) >= DOUBLING_PAYS * max(ratios[:-2], default=0)
        pays &= last.call_s < LONGEST_STEP * last.plain_call_s
        examples = run.loader.examples if run.loader else None
        fits = examples is None or 2 * value <= examples
        fits &= memory.most_batch_ratio(examined, run) >= 2
    return Setup({name: str(value)}) if pays and fits else None


def with_partner(candidate: Candidate, entries: list[Entry]) -> Setup | None:
    """Add the candidate's partner to its best value, if that falls short of the prediction."""
    best = max(entries, key=lambda each: each.ratio)
    if candidate.partner and candidate.predicted and 0 < best.ratio < candidate.predicted[0]:
        return best.change.plus(candidate.partner)
    return None


def shortlists(evaluation: Evaluation, entries: list[Entry]) -> Iterator[list[Entry]]:
    """Yield what to prove, and then what to prove if that fails a check.

    That is all that the user named, or the first value that is as good as any.
    """
    source = evaluation.candidate.source
    hopeful = [
        each
        for each in entries
        if each.ratio >= (WORTH_PROVING if each.is_switched else WORTH_STARTS)[source]
    ]
    if source == "user":
        yield [each for each in hopeful if evaluation.is_sound(each)]
        return
    doubles = evaluation.candidate.doubles
    if (
        doubles
        and FIXES[doubles].resizes_batches
        and not evaluation.examined.diagnosis.result.inference
    ):
        sizes = _sizes_that_learn(evaluation, [n for n in hopeful if n.ratio >= DOUBLING_PAYS])
        yield from ([each] for each in sizes[::-1] if evaluation.check(each))
        return
    while hopeful:
        _race_the_fastest(evaluation, hopeful)
        best = max(each.ratio for each in hopeful)
        chosen = next(each for each in hopeful if each.ratio >= AS_GOOD * best)
        # Most guesses gain nothing, so they are checked only once they have won.
        can_wait = source == "guess" and chosen.is_switched
        if not chosen.is_out and (can_wait or evaluation.is_sound(chosen)):
            yield [chosen]
        hopeful.remove(chosen)


def _race_the_fastest(evaluation: Evaluation, entries: list[Entry]) -> None:
    ranked = sorted(entries, key=lambda each: -each.ratio)
    close = [each for each in ranked[:RACED] if each.ratio >= CLOSE_BEHIND * ranked[0].ratio]
    may_race = all(each.is_switched for each in close) and not evaluation.policy.is_real_run
    if len(close) > 1 and may_race:
        rounds = RACE_ROUNDS - min(len(each.screening) for each in close)
        evaluation.race(close, rounds, RACE_SHARE_OF_BUDGET * evaluation.tally.runner.left_s)


def _sizes_that_learn(evaluation: Evaluation, sizes: list[Entry]) -> list[Entry]:
    """Find them by bisection: beyond some size, each learns less at any rate."""
    _race_the_fastest(evaluation, sizes)
    least = NEARLY_AS_FAST * max((each.ratio for each in sizes), default=0)
    sizes = sizes[: next((n + 1 for n, each in enumerate(sizes) if each.ratio >= least), 0)]
    if not sizes:
        return []
    evaluation.tally.learning.prepare(evaluation.examined.baseline, sizes)

    def learns_less(entry: Entry) -> bool:
        entry.has_smaller_size = entry is not sizes[0] and not any(
            each.trial.learns_as_well for each in sizes if each.is_judged
        )
        return not evaluation.learns(entry, confirms=False)

    end = bisect.bisect(sizes, False, key=learns_less)
    for each in sizes[:end]:
        each.is_below_one_that_kept_up = True
    return sizes[:end]
