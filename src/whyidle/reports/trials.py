"""The terminal report of tune."""

import difflib
import textwrap
from collections.abc import Iterator

from rich.text import Text

from whyidle.model.report import Throughput
from whyidle.model.tuning import SCREENED, AutoRun, BatchCurve, Edit, Trial, Tuning
from whyidle.reports.terminal import place_line
from whyidle.reports.text import columns, line, number, short_path, verbatim

MOST_REWRITES = 2
FASTEST = {
    "exact": "Fastest with the same results",
    "numerics": "Fastest, including changes to rounding or random draws",
}
RECOMMENDED = "is the fastest that was proven, and shown to learn as well."


def _label(trial: Trial) -> str:
    added = " ".join(fix for fix in trial.fixes if fix not in trial.against)
    whole = " ".join(trial.fixes)
    return f"+ {added}" if added not in ("", whole) else whole


def is_only_screened(trial: Trial) -> bool:
    return trial.outcome == "no-difference" and trial.reason == SCREENED


def outcome_of(trial: Trial) -> str:
    if is_only_screened(trial):
        return f"{trial.speedup:.2f}× in a quick test"
    if trial.learns_less:
        return f"rejected: {trial.reason}"
    text = trial.outcome.replace("-", " ")
    if trial.reason and trial.outcome in ("no-difference", "faster"):
        text = "not proven, at" if trial.outcome == "no-difference" else "not recommended, although"
    if trial.speedup:
        text += f" {trial.speedup:.2f}×"
    if trial.interval:
        text += " ({:.2f} to {:.2f})".format(*trial.interval)
    if trial.one_off_s:
        repaid = f", repaid in {trial.payback_steps:,} steps" if trial.payback_steps else ""
        text += f", after {trial.one_off_s:.0f} s once{repaid}"
    return f"{text}: {trial.reason}" if trial.reason not in (None, SCREENED) else text


def trial_line(trial: Trial) -> str:
    return f"{_label(trial)}: {outcome_of(trial)}"


def rates_text(rates: Throughput) -> str:
    named = (
        (rates.step_ms, "ms a step"),
        (rates.samples_per_s, "samples/s"),
        (rates.tokens_per_s, "tokens/s"),
    )
    return " · ".join(f"{number(value)} {unit}" for value, unit in named if value)


def trial_parts(tuning: Tuning) -> Iterator[Text]:
    if not tuning.trials:
        return
    yield Text()
    shown = [each for each in tuning.trials if not is_only_screened(each)]
    labels = columns([[_label(trial), trial.risk.ljust(12)] for trial in shown])
    for label, trial in zip(labels, shown, strict=True):
        style = "green" if trial.outcome == "faster" and not trial.reason else ""
        yield line(f"{label.ljust(max(map(len, labels)))}  {outcome_of(trial)}", style, 2)
    if screened := screened_text(tuning):
        yield line(screened, "dim", 2)


def screened_text(tuning: Tuning) -> str | None:
    screened = filter(is_only_screened, tuning.trials)
    listed = ", ".join(f"{_label(n)} {n.speedup:.1f}×" for n in screened)
    return f"Only tested quickly: {listed}" if listed else None


def tuning_parts(tuning: Tuning) -> Iterator[Text]:
    yield line(tuning.summary, "bold")
    yield line(f"Before: {tuning.verdict} · {rates_text(tuning.throughput)}", "dim")
    if tuning.edits:
        yield from (Text(), line("The change to make:", "bold"))
        for edit in tuning.edits:
            yield from _edit(edit)
    yield from trial_parts(tuning)
    shown, is_real_run = None, isinstance(tuning, AutoRun)
    for risk, best in tuning.best_by_risk.items():
        if best and best not in (shown, tuning.best) and not is_real_run:
            yield from [Text()] * (shown is None)
            yield line(f"{FASTEST[risk]}: {best.speedup:.2f}× with {' '.join(best.fixes)}")
            shown = best
    if tuning.batch_curve:
        yield Text()
        yield from _curve(tuning.batch_curve)
    for finding in tuning.rewrites[:MOST_REWRITES]:
        ceiling = f" · about {finding.at_most:.1f}× more" if finding.at_most else ""
        yield from (Text(), line(f"Left for a change by hand: {finding.rule}{ceiling}", "bold"))
        yield from map(place_line, finding.where[:2])
        yield line(" ".join([finding.message, *finding.advice[:1]]), indent=3)
    yield Text()
    yield from [line(tuning.protection, "dim")] * (not is_real_run)
    yield from (line(f"Note: {note}") for note in tuning.notes)
    if tuning.next:
        yield verbatim(f"Next: {tuning.next}")


def _curve(curve: BatchCurve) -> Iterator[Text]:
    ran = [point for point in curve.points if not point.failure]
    has_tokens = any(point.tokens_per_s for point in ran)
    memory = "GPU MiB" if curve.memory_of == "gpu" else "RAM MiB"
    loss_at = f"loss at {curve.equal_samples:,} samples" if curve.equal_samples else ""
    rows = [["", "samples/s", *["tokens/s"] * has_tokens, memory, loss_at]]
    for point in ran:
        peak_mib = point.peak_memory_bytes and point.peak_memory_bytes / 2**20
        values = [point.samples_per_s, *[point.tokens_per_s] * has_tokens, peak_mib]
        loss = "" if point.loss is None else f"{point.loss:.4g}"
        loss += ", worse" * (point.learns_as_well is False)
        rows.append([point.fix, *(number(value) if value else "" for value in values), loss])
    yield line(f"Batch size: {curve.recommended} {RECOMMENDED}", "bold")
    yield from (line(row, indent=2) for row in columns(rows))
    yield from (line(f"{p.fix}  {p.failure}", indent=2) for p in curve.points if p.failure)


def diff_lines(edit: Edit) -> list[str]:
    """Return an edit's lines, each behind its mark: a minus, a plus, or a space if it stays."""
    before, after = _code_lines(edit.before), _code_lines(edit.after or edit.before)
    return [each for each in difflib.ndiff(before, after) if not each.startswith("?")]


def _code_lines(text: str | None) -> list[str]:
    first, _, rest = (text or "").partition("\n")  # Only the first has lost its indentation.
    return f"{first}\n{textwrap.dedent(rest)}".strip().splitlines()


def _edit(edit: Edit) -> Iterator[Text]:
    where = f"{short_path(edit.file)}:{edit.line}  " if edit.file else ""
    yield line(where + edit.advice, indent=2)
    for each in diff_lines(edit):
        yield line(each, {"-": "red", "+": "green"}.get(each[0], "dim"), 4)
