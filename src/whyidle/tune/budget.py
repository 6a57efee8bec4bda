"""What each candidate is likely to cost, which to try first, and what to say of that."""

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
MOST_SAVING = 0.9


def usual_one_off_s(change: Setup) -> float:
    return USUAL_SHARE_OF_LONGEST * sum(FIXES[name].start_s for name in change.fixes)


def compares_losses(candidate: Candidate) -> bool:
    return any(FIXES[name].least_risk == "optimisation" for name in candidate.changes[0].fixes)


def likely_speedup(candidate: Candidate) -> float:
    return 1 / (1 - min(candidate.saving, MOST_SAVING))


def cost_s(runner: Runner, candidate: Candidate, rhythm: blocks.Rhythm) -> float:
    change = candidate.changes[0]
    tried = 3 if candidate.doubles else len(candidate.changes)
    one_off_s = usual_one_off_s(change)
    if not runner.can_switch(change):
        start_s = runner.start_s + one_off_s + blocks.STARTED_S + 13 * rhythm.step_s
        turns_s = proof.TURNS_IN_A_ROUND * max(blocks.TURN_S, rhythm.step_s)
        round_s = 2 * (turns_s if runner.most_jobs > 1 else start_s)
        return (1 + tried) * start_s + proof.LOOKS[1] * round_s
    pairs = proof.FEWEST_PAIRS if likely_speedup(candidate) > proof.CLEAR_GAIN else USUAL_PAIRS
    block_s = max(blocks.SWITCHED_S, rhythm.step_s) + rhythm.settle_calls * rhythm.step_s
    running_s = 2 * block_s * (pairs + 2 * tried) + CHECKS_S + tried * one_off_s
    if compares_losses(candidate):
        running_s += 3 * runner.start_s + 4 * max(blocks.CHECKED_S, 100 * rhythm.step_s)
    restarts = running_s / rhythm.step_s / max(runner.calls_in_a_start(change), 1)
    return running_s + restarts * runner.start_s


def in_order(runner: Runner, candidates: list[Candidate], rhythm: blocks.Rhythm) -> list[Candidate]:
    """Sort candidates by their likely gain for each second that they cost."""

    def worth(candidate: Candidate) -> tuple[bool, float]:
        # Less accumulation is a larger batch that changes no learning, so it goes before any other.
        goes_first = "accumulation" in candidate.changes[0].fixes
        return goes_first, math.log(likely_speedup(candidate)) / cost_s(runner, candidate, rhythm)

    return sorted(candidates, key=worth, reverse=True)


def plan(runner: Runner, candidates: list[Candidate], rhythm: blocks.Rhythm) -> str:
    parts = [f"a start takes {runner.start_s:.0f} s"]
    for is_switched, how in ((True, "in the running job"), (False, "by further starts")):
        some = [each for each in candidates if runner.can_switch(each.changes[0]) == is_switched]
        if some:
            seconds = sum(cost_s(runner, each, rhythm) for each in some)
            parts.append(
                f"{how}, {_listed([each.name for each in some])}, in about {seconds:.0f} s"
            )
    if any(runner.can_switch(each.changes[0]) for each in candidates):
        parts.append("one more start confirms the best")
    return f"plan for the {runner.left_s:.0f} s left: " + "; ".join(parts)


def untried_note(runner: Runner, untried: list[Candidate], rhythm: blocks.Rhythm) -> str:
    """Name what there was no time for, and what the most promising of it would cost and gain."""
    first, *others = in_order(runner, untried, rhythm)
    seconds = runner.elapsed_s + cost_s(runner, first, rhythm) + runner.start_s
    speedup, minutes = likely_speedup(first), math.ceil(1.1 * seconds / 60)
    note = (
        f"The budget had no room to settle {first.name}, which may gain about "
        f"{speedup:.{1 + (speedup < 1.1)}f}×. About --budget {minutes}m would."
    )
    return note + f" Also left: {_listed([each.name for each in others])}." * bool(others)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return ", ".join(names[:MOST_NAMED]) + more
