"""What each candidate is likely to cost, and what to say of that."""

import math

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Setup
from whyidle.tune import blocks, proof
from whyidle.tune.runner import Runner

USUAL_PAIRS = 16
CHECKS_S = 2.0
# A fix's `start_s` is the most that it may take.
USUAL_SHARE_OF_LONGEST = 0.03
MOST_NAMED = 6


def usual_one_off_s(change: Setup) -> float:
    return USUAL_SHARE_OF_LONGEST * sum(FIXES[name].start_s for name in change.fixes)


def compares_losses(candidate: Candidate) -> bool:
    return any(FIXES[name].least_risk == "optimisation" for name in candidate.changes[0].fixes)


def cost_s(runner: Runner, candidate: Candidate, rhythm: blocks.Rhythm) -> float:
    change = candidate.changes[0]
    tried = 3 if candidate.doubles else len(candidate.changes)
    one_off_s = usual_one_off_s(change)
    if not runner.can_switch(change):
        start_s = runner.start_s + one_off_s + blocks.STARTED_S + 13 * rhythm.step_s
        turns_s = proof.TURNS_IN_A_ROUND * max(blocks.TURN_S, rhythm.step_s)
        round_s = 2 * (turns_s if runner.most_jobs > 1 else start_s)
        return (1 + tried) * start_s + proof.LOOKS[1] * round_s
    block_s = max(blocks.SWITCHED_S, rhythm.step_s) + rhythm.settle_calls * rhythm.step_s
    running_s = 2 * block_s * (USUAL_PAIRS + 2 * tried) + CHECKS_S + tried * one_off_s
    if compares_losses(candidate):
        running_s += 3 * runner.start_s + 4 * max(blocks.CHECKED_S, 100 * rhythm.step_s)
    restarts = running_s / rhythm.step_s / max(runner.calls_in_a_start(change), 1)
    return running_s + restarts * runner.start_s


def plan(runner: Runner, candidates: list[Candidate], rhythm: blocks.Rhythm) -> str:
    parts = [f"a start takes {runner.start_s:.0f} s"]
    for is_switched, how in ((True, "in the running job"), (False, "by further starts")):
        some = [each for each in candidates if runner.can_switch(each.changes[0]) == is_switched]
        if some:
            seconds = sum(cost_s(runner, each, rhythm) for each in some)
            parts.append(f"{how}, {_names(some)}, in about {seconds:.0f} s")
    if any(runner.can_switch(each.changes[0]) for each in candidates):
        parts.append("one more start confirms the best")
    return f"plan for the {runner.left_s:.0f} s left: " + "; ".join(parts)


def untried_note(runner: Runner, untried: list[Candidate], rhythm: blocks.Rhythm) -> str:
    seconds = runner.elapsed_s + sum(cost_s(runner, each, rhythm) for each in untried)
    minutes = math.ceil(1.25 * (seconds + runner.start_s) / 60)
    return (
        f"The budget had no room for {_names(untried)}. About --budget {minutes}m would cover that."
    )


def _names(candidates: list[Candidate]) -> str:
    names = [each.name for each in candidates]
    more = f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return ", ".join(names[:MOST_NAMED]) + more
