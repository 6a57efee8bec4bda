"""Doubles a number of workers or a batch size while that pays, and picks the values to prove."""

import bisect

import psutil

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Setup
from whyidle.tune.evaluation import Evaluation
from whyidle.tune.examination import Entry

DOUBLING_PAYS = 1.1
MOST_DOUBLINGS = 11
MOST_WORKERS = 32
# A step's fixed cost is less than a plain step. In one this much longer, little is left to spread.
LONGEST_STEP = 6
STILL_WAITING_SHARE = 0.1
FULL_MEMORY_SHARE = 0.9
# A screening cannot tell these apart, so they are raced.
CLOSE_BEHIND = 0.75
RACED, RACE_ROUNDS, RACE_SHARE_OF_BUDGET = 3, 8, 0.05
AS_GOOD = 0.96
# A screening is noisy, so a fix with a reason behind it gets the benefit of the doubt.
WORTH_PROVING = {"finding": 0.75, "user": 0.75, "guess": 0.9}
WORTH_STARTS = {"finding": 0.9, "user": 0.8, "guess": 1.06}


def doubled(name: str, entries: list[Entry], memory_bytes: int | None) -> Setup | None:
    """Return twice the last value, if it may pay and fits the memory of the host or the GPU."""
    last, ratios = entries[-1], [1, *(each.ratio for each in entries)]
    if last.is_out or len(entries) >= MOST_DOUBLINGS:
        return None
    value, (plain, run) = 2 * int(last.change.fixes[name]), last.screening[-1]
    if not FIXES[name].resizes_batches:
        pays = ratios[-1] >= DOUBLING_PAYS * ratios[-2]
        waits = run.result.timed.input_ns > STILL_WAITING_SHARE * run.result.took_ns
        fits = value <= MOST_WORKERS and (waits or run.result.graph_runtime)
    else:
        # One noisy screening looks like a plateau, so it takes two to end the curve.
        pays = max(ratios[-2:]) >= DOUBLING_PAYS * max(ratios[:-2], default=0)
        pays &= last.call_s < LONGEST_STEP * last.plain_call_s
        examples = run.loader.examples if run.loader else None
        half = entries[-2].screening[-1][1] if len(entries) > 1 else plain
        peak_bytes = run.result.peak_bytes
        # Running out of a GPU's memory costs a start. The host would swap, or end another process.
        has_room = (
            3 * peak_bytes - 2 * half.result.peak_bytes < FULL_MEMORY_SHARE * memory_bytes
            if memory_bytes
            else 2 * peak_bytes < psutil.virtual_memory().available
        )
        fits = has_room and (examples is None or 2 * value <= examples)
    return Setup({name: str(value)}) if pays and fits else None


def with_partner(candidate: Candidate, entries: list[Entry]) -> Setup | None:
    """Add the candidate's partner to its best value, if that falls short of the prediction."""
    best = max(entries, key=lambda each: each.ratio)
    if candidate.partner and candidate.predicted and 0 < best.ratio < candidate.predicted[0]:
        return best.change.plus(candidate.partner)
    return None


def shortlist(evaluation: Evaluation, entries: list[Entry]) -> list[Entry]:
    """Choose what to prove: all that the user named, or the first value that is as good as any."""
    source = evaluation.candidate.source
    hopeful = [
        each
        for each in entries
        if each.ratio >= (WORTH_PROVING if each.is_switched else WORTH_STARTS)[source]
    ]
    if source == "user":
        # Equal time is better known after the proof, so learning is compared then.
        for each in hopeful:
            if each.trial.risk != "optimisation":
                _is_sound(evaluation, each)
        return [each for each in hopeful if not each.is_out]
    while hopeful:
        ranked = sorted(hopeful, key=lambda each: -each.ratio)
        close = [each for each in ranked[:RACED] if each.ratio >= CLOSE_BEHIND * ranked[0].ratio]
        may_race = all(each.is_switched for each in close) and not evaluation.policy.is_real_run
        if len(close) > 1 and may_race:
            rounds = RACE_ROUNDS - min(len(each.screening) for each in close)
            evaluation.race(close, rounds, RACE_SHARE_OF_BUDGET * evaluation.tally.runner.left_s)
        best = max(each.ratio for each in hopeful)
        chosen = next(each for each in hopeful if each.ratio >= AS_GOOD * best)
        # Most guesses gain nothing, and need no check.
        is_idle_guess = source == "guess" and chosen.ratio < DOUBLING_PAYS and chosen.is_switched
        if not chosen.is_out and (is_idle_guess or _is_sound(evaluation, chosen)):
            return [chosen]
        place = hopeful.index(chosen)
        if chosen.learns_less and evaluation.candidate.doubles:
            hopeful = _those_that_learn(evaluation, hopeful[:place])
        else:
            del hopeful[place]
    return []


def _those_that_learn(evaluation: Evaluation, sizes: list[Entry]) -> list[Entry]:
    """Find by bisection the sizes that learn as well. Beyond some size, each learns less."""
    end = bisect.bisect(sizes, False, key=lambda each: not _is_sound(evaluation, each))
    return sizes[:end]


def _is_sound(evaluation: Evaluation, entry: Entry) -> bool:
    was_checked = entry.is_checked
    is_sound = evaluation.check(entry) and entry.learns_less is None
    if not (is_sound or was_checked):
        evaluation.restate(entry)
    return is_sound
