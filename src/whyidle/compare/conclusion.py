"""Puts a live comparison into words and into its report."""

import linecache
import math
import os

from msgspec.structs import replace

from whyidle.account.result import Account
from whyidle.compare import moved
from whyidle.compare.results import Agreement
from whyidle.compare.speed import Speed, step_s
from whyidle.compare.starts import Version
from whyidle.compare.turns import Turns
from whyidle.compare.wording import outcome_of, pace_text
from whyidle.diagnose.examine import examine
from whyidle.model.cause import Cause
from whyidle.model.comparison import Comparison, Learning
from whyidle.model.report import Throughput
from whyidle.model.secrets import quoted_line
from whyidle.model.stacks import Stacks
from whyidle.sandbox.revision import Revision
from whyidle.tune.proof import Gain
from whyidle.tune.work import Work, common_unit, total

COMPILED_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".pyx", ".rs")
RESULTS = {
    "identical": "with identical results",
    "close": "with the same results, but for rounding",
    None: "and the results could not be compared",
}
COARSELY = "and the results are unconfirmed: its 16 bits or TF32 show the losses only to within 1%"
PAUSES = (Cause.EVALUATION, Cause.CHECKPOINT, Cause.ROLLOUT)  # These are phases of their own.
MAY_BE_MEANT = ("size", "order", "draws")


def conclude(
    turns: Turns, found: Agreement, learning: Learning | None, versions: tuple[Version, Version]
) -> Comparison:
    speed, steps = turns.speed, _run_steps(turns)
    steady, whole = speed.steady_gain(), speed.run_gain(steps) if steps else None
    is_of_run = whole is not None and _overrules(whole, steady)
    gain = whole if whole and is_of_run else steady
    works = [
        total(n.work for each in side for n in each.turns)
        for side in zip(*turns.rounds, strict=True)
    ]
    spans_ms = [1e3 * each for each in speed.steady_s()]
    reports = [each.report if each else None for each in map(turns.diagnoses.get, ("old", "new"))]
    old, new = turns.rounds[0]
    startups_s = speed.once_s()["start-up"]
    before = _throughput(old.steps, works[0], spans_ms[0], startups_s[0])
    after = _throughput(new.steps, works[1], spans_ms[1] * turns.ratio, startups_s[1])
    result = Comparison(
        outcome=outcome_of(gain),
        speedup=round(gain.speedup, 3),
        interval=gain.interval if gain.half_width < math.inf else None,
        summary="",
        unit=common_unit(*works),
        before=before,
        after=after,
        verdicts=(
            reports[0].verdict if reports[0] else "unknown",
            reports[1].verdict if reports[1] else "unknown",
        ),
        causes=[],
        notes=[*_result_notes(found, learning), *_revision_notes(turns, versions[0].revision)],
        devices=(old.latest.result.world_size, new.latest.result.world_size),
        names=(versions[0].name, versions[1].name),
        runs=(len(turns.rounds),) * 2,
        phases=speed.phases(),
        first_finding=next(iter(reports[1].findings if reports[1] else ()), None),
        results=None if is_coarse(found) else found.results,
        first_difference=found.difference,
        compared_steps=found.steps,
        learning=learning,
        run_speedup=round(whole.speedup, 3) if whole else None,
        not_reached=_not_reached(turns, speed),
    )
    if all(reports):
        _add_what_moved(result, turns, speed, versions[0].revision)
    when = _when(speed) * (result.outcome != "no-difference")
    _add_summary(result, pace_text(gain, " over the whole run" if is_of_run else when), found)
    if speed.design == "starts":
        result.notes.append("The two cannot run side by side, so whole starts took turns.")
    if result.interval is None:
        result.notes.append("Too few turns were timed for an interval. Give a larger --budget.")
    return result


def _when(speed: Speed) -> str:
    if speed.is_by_epoch:
        return " from the second epoch"
    return f" after step {speed.first_steps:,}" if speed.first_steps else ""


def _throughput(steps: int, work: Work, step_ms: float, startup_s: float) -> Throughput:
    samples, tokens = (1e3 * n / work.steps / step_ms or None for n in (work.samples, work.tokens))
    return Throughput(steps, step_ms, samples, tokens, startup_s=startup_s)


def _overrules(whole: Gain, steady: Gain) -> bool:
    """Whether what happens once in a run outweighs what its steady steps show."""
    is_not_repaid = steady.low > 1 > whole.speedup * 1.1
    return outcome_of(whole) != outcome_of(steady) and (
        outcome_of(whole) != "no-difference" or is_not_repaid
    )


def _run_steps(turns: Turns) -> list[float] | None:
    """Return how much work each version's whole run has, in the old one's steps."""
    old, new = turns.rounds[0]
    if old.has_ended and new.has_ended:
        return [old.steps, new.steps * turns.ratio]
    is_alike = turns.run_steps and not (old.has_ended or new.has_ended) and turns.ratio == 1
    return [turns.run_steps or 0] * 2 if is_alike else None


def _add_summary(result: Comparison, pace: str, found: Agreement) -> None:
    difference, learning = found.difference, result.learning
    if difference is None:
        same = (
            "with losses inside the old job's own spread"
            if found.repeats is False and found.results
            else COARSELY
            if is_coarse(found)
            else RESULTS[found.results]
        )
        result.summary = f"{pace}, {same}."
        return
    rank = f" on rank {difference.rank}" * bool(difference.rank)
    result.summary = f"Different results{rank}: {difference.message}. {pace}"
    is_sound = learning and learning.learns_as_well and difference.what in MAY_BE_MEANT
    if learning and (is_sound or not learning.learns_as_well):
        result.summary += ", and it learns as well." if is_sound else ", but it learns less."
    else:
        result.summary += ", but not at the same work." if result.outcome == "faster" else "."
    if result.outcome == "faster" and not is_sound:
        result.outcome = "rejected"


def is_coarse(found: Agreement) -> bool:
    """Whether the two agree only as far as rounding to 16 bits can show, which may hide a fault."""
    is_by_step = found.results == "close" and found.repeats is not False
    return is_by_step and found.has_low_precision and not found.full_precision_steps


def _result_notes(found: Agreement, learning: Learning | None) -> list[str]:
    notes = []
    if steps := found.full_precision_steps:
        notes.append(f"With 16 bits and TF32 held off, the two agreed for {steps:,} steps.")
    if is_coarse(found):
        notes.append("To confirm them, both must run in 32 bits, within the budget and the memory.")
    if found.repeats is False:
        notes.append(
            "The old job does not repeat itself, although whyidle seeds the global generators. "
            "Seed its own too, and each step can be compared."
        )
    elif found.results == "close" and found.drifted_at:
        notes.append(
            f"By step {found.drifted_at:,} rounding had grown, so only mean losses count after it."
        )
    if (
        found.results in ("identical", "close")
        and found.batches_differ_at
        and found.repeats is not False
    ):
        notes.append(f"The batches differ from step {found.batches_differ_at:,}, to no effect.")
    if found.has_unmatched_outputs:
        notes.append("Evaluation's outputs were not compared: they have other shapes, or vary.")
    if found.difference and found.repeats is None:
        notes.append("There was no time to see whether the old job repeats itself.")
    if found.difference and found.difference.what in MAY_BE_MEANT and not learning:
        notes.append(
            "Whether it learns as well could not be compared. A larger --budget may allow that."
        )
    if found.results is None and found.repeats is not False:
        notes.append("No loss, weight or output of the two jobs could be read and matched.")
    return notes


def _revision_notes(turns: Turns, revision: Revision | None) -> list[str]:
    if revision is None:
        return []
    if not revision.files:
        return ["No tracked file has changed, so both sides ran the same code."]
    notes = []
    loaded = {os.path.basename(n) for start in turns.rounds[0] for n in start.ranks[0].files}
    if all(
        each.endswith(".py") and os.path.basename(each) not in loaded for each in revision.files
    ):
        notes.append(
            "The first steps imported none of the changed files. If the project is installed as a "
            "copy, install it with pip install -e."
        )
    if any(each.endswith(COMPILED_SOURCES) for each in revision.files):
        notes.append("Compiled sources have changed, and both sides used today's build of them.")
    return notes


def _not_reached(turns: Turns, speed: Speed) -> list[str]:
    old, new = turns.rounds[0]
    if old.has_ended and new.has_ended:
        return []
    totals = [each.totals for start in (old, new) for each in start.turns]
    seen = {
        "a second epoch": any(each.epoch_count for each in totals) or speed.first_steps,
        "an evaluation": any(each.evaluation_ns for each in totals),
        "a save": any(each.checkpoint_ns for each in totals),
        "the run's end": False,
    }
    return [name for name, was_seen in seen.items() if not was_seen]


def _add_what_moved(
    result: Comparison, turns: Turns, speed: Speed, revision: Revision | None
) -> None:
    accounts: list[Account] = []
    recordings = [turns.diagnoses[each].recording for each in ("old", "new")]
    for recording in recordings:
        accounts.append(max(examine(recording).accounts, key=lambda n: n.throughput.step_ms or 0))
    stacks = [_with_old_text(recordings[0].stacks, revision), recordings[1].stacks]
    for phase in result.phases if any(each.share(Cause.ROLLOUT) for each in accounts) else ():
        phase.name = phase.name.replace("evaluation", "rollouts and evaluation")  # Timed as one.
    spans_ms = [1e3 * each for each in step_s(speed.steady_pairs)]
    result.causes = moved.causes(accounts, spans_ms, PAUSES)
    result.lines = moved.lines(accounts, stacks, spans_ms, PAUSES)


def _with_old_text(stacks: Stacks, revision: Revision | None) -> Stacks:
    """Quote the old version's lines from its own files. The journal's reader took today's."""
    files = revision.files if revision else {}
    frames = [
        replace(each, code=quoted_line(linecache.getline(copy, each.line)))
        if (copy := files.get(os.path.realpath(each.file)))
        else each
        for each in stacks.frames
    ]
    return Stacks(frames, stacks.node_frame, stacks.node_parent)
