"""The report of compare, as lines and tables that each format lays out."""

from collections.abc import Iterator

from rich.text import Text

from whyidle.model.comparison import CauseChange, Comparison, PhaseChange
from whyidle.reports.terminal import place_line
from whyidle.reports.text import columns, line, number, short_path
from whyidle.reports.trials import rates_text

SMALLEST_CHANGE = 0.03


def _time(phase: PhaseChange, ms: float) -> str:
    return f"{number(ms)} ms" if phase.per == "step" else f"{number(ms / 1e3)} s"


def phase_rows(result: Comparison) -> list[list[str]]:
    rows = []
    for each in result.phases:
        gain = f"{each.speedup:.2f}×" if each.speedup else ""
        gain += " ({:.2f} to {:.2f})".format(*each.interval) if each.interval else ""
        name = each.name + ", a step" * (each.per == "step")
        rows.append([name, _time(each, each.before_ms), _time(each, each.after_ms), gain])
    if result.run_speedup:
        rows.append(["the whole run", "", "", f"{result.run_speedup:.2f}×"])
    return rows


def moved_causes(result: Comparison) -> list[CauseChange]:
    sides = zip(*((n.before_ms or 0, n.after_ms or 0) for n in result.causes), strict=True)
    least_ms = SMALLEST_CHANGE * max(map(sum, sides), default=0)
    # Two ledgers of one job differ too, so without a change in speed they would only mislead.
    is_shown = result.outcome != "no-difference"
    return [
        n
        for n in result.causes
        if is_shown and abs((n.after_ms or 0) - (n.before_ms or 0)) >= least_ms
    ]


def cells(*times_ms: float | None) -> list[str]:
    return ["none" if each is None else f"{number(each)} ms" for each in times_ms]


def result_lines(result: Comparison) -> list[str]:
    lines, learning = [], result.learning
    if result.results in ("identical", "close"):
        lines.append(f"Results were compared over {result.compared_steps:,} steps.")
    if learning:
        own = "diverges" if learning.after_loss is None else f"is {learning.after_loss:.4g}"
        old = f"{min(learning.before_losses):.4g} to {max(learning.before_losses):.4g}"
        lines.append(
            f"After the samples of {learning.steps:,} steps the loss {own}, against {old} in "
            f"{len(learning.before_losses)} runs of {result.names[0]}."
        )
    return lines + [f"Not reached: {', '.join(result.not_reached)}."] * bool(result.not_reached)


def side_lines(result: Comparison) -> list[tuple[str, str]]:
    sides = zip(
        result.names, result.verdicts, (result.before, result.after), result.runs, strict=True
    )
    return [
        (name, f"{verdict} · {rates_text(rates)}" + f" · {runs} runs" * (runs > 1))
        for name, verdict, rates, runs in sides
    ]


def comparison_parts(result: Comparison) -> Iterator[Text]:
    yield line(result.summary, "bold")
    width = max(map(len, result.names)) + 1
    yield from (line(f"{name + ':':<{width}} {facts}", "dim") for name, facts in side_lines(result))
    yield from map(line, result_lines(result))
    causes = [[n.cause, *cells(n.before_ms, n.after_ms), ""] for n in moved_causes(result)]
    phases = phase_rows(result)
    if phases or causes:
        rows = [
            ["", *result.names, ""],
            *phases,
            *[["In a step:", "", "", ""]] * bool(causes),
            *causes,
        ]
        table = columns([row[:3] for row in rows])
        wide = max(map(len, table))
        yield Text()
        yield from (
            line(f"{n.ljust(wide)}  {row[3]}".rstrip(), indent=2)
            for n, row in zip(table, rows, strict=True)
        )
    for number_, each in enumerate(result.lines if causes else ()):
        yield from [Text()] * (not number_)
        before, after = cells(each.before_ms, each.after_ms)
        shown = line(
            f"{before} to {after}  {short_path(each.file)}:{each.line}  {each.code}", indent=2
        )
        shown.no_wrap = True
        yield shown
    if finding := result.first_finding:
        share = f" · {finding.share:.0%} of the time" if finding.share else ""
        yield from (Text(), line(f"Now first: {finding.rule}{share}", "bold"))
        yield from map(place_line, finding.where[:1])
        yield line(finding.message, indent=3)
    yield from [Text()] * bool(result.notes)
    yield from (line(f"Note: {note}") for note in result.notes)
