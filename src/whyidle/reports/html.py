"""The report as one page that needs no network. The page's own files are in `page/`."""

import functools
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from whyidle.model.cause import MEANINGS, Cause
from whyidle.model.checkup import Checkup
from whyidle.model.comparison import CauseChange, Comparison, PhaseChange, Result
from whyidle.model.encoding import plain_number
from whyidle.model.report import DeviceReport, Report
from whyidle.model.tuning import RISK_MEANINGS, AutoRun, Trial, Tuning
from whyidle.reports import GetDetail, comparison, run_facts, screen, terminal, text, trials

PAGE = Path(__file__).with_name("page")
STYLES = ("uplot/uPlot.min.css", "report.css")
SCRIPTS = ("uplot/uPlot.iife.min.js", "charts.js", "timeline.js")
MOST_RANKS = 64


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": text.number,
        "short_path": text.short_path,
    }
    environment.filters["per_step_ms"] = terminal.per_step_ms
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html")


def render(result: Result, get_detail: GetDetail) -> bytes:
    values: dict[str, Any] = {
        "summary": result.summary,
        "styles": _own_files(STYLES),
        "scripts": _own_files(SCRIPTS),
        "report": None,
        "comparison": None,
    }
    if isinstance(result, Comparison):
        values |= {"comparison": result, "layout": comparison, "longest_ms": _longest_ms(result)}
        return _template().render(values, meanings=MEANINGS).encode(errors="replace")
    if isinstance(result, Checkup):
        return _template().render(values, lines=screen.plain_text(result).splitlines()).encode()
    detail, tuning = get_detail(), result if isinstance(result, Tuning) else None
    if detail and isinstance(result, AutoRun) and result.trials:  # Trials change the pace.
        detail.stalls, detail.stall_count = [], 0
    shown = terminal.shown_device(result)
    data = {
        "causes": [each.label for each in Cause],
        "meanings": MEANINGS,
        "detail": detail,
        "curve": tuning and tuning.batch_curve,
        "losses": tuning.loss_curves if tuning else [],
    }
    listed = _in_order(tuning) if tuning else []
    page = _template().render(
        values,
        report=result,
        tuning=tuning,
        detail=detail,
        data=msgspec.to_builtins(data, enc_hook=plain_number),
        facts=terminal.facts_of(result, shown),
        ledger=_shares(shown) if shown else [],
        caption=shown and terminal.ledger_caption(result, shown),
        step_ms=terminal.per_step_ms(shown.ledger) if shown and shown.ledger else 0,
        meanings=MEANINGS | RISK_MEANINGS,
        run_facts=run_facts,
        gain_text=terminal.gain_text,
        files_text=terminal.files_text,
        trials=listed,
        ranks=[(each, _shares(each)) for each in _compared(result)],
        late_rank=next(
            (n.evidence["late_rank"] for n in result.findings if "late_rank" in n.evidence), None
        ),
        what_if=terminal.what_if_text(result),
        screened=tuning and trials.screened_text(tuning),
        sensors=terminal.sensor_lines(result),
        ceiling=terminal.ceiling_text(result),
        outcome_of=trials.outcome_of,
        diff_lines=trials.diff_lines,
        widest=max([2, *(max(each.interval or [each.speedup or 0]) for each in listed)]),
    )
    return page.encode(errors="replace")


def _longest_ms(result: Comparison) -> dict[str, float]:
    """Return the scale of each kind of bar."""
    longest: dict[str, float] = {}
    bars: list[tuple[str, PhaseChange | CauseChange]] = [(each.per, each) for each in result.phases]
    for kind, each in bars + [("cause", each) for each in result.causes]:
        longest[kind] = max(longest.get(kind, 0), each.before_ms or 0, each.after_ms or 0)
    return longest


def _in_order(tuning: Tuning) -> list[Trial]:
    """The best, then the other proven ones, and last those that failed a check."""

    def standing(trial: Trial) -> tuple[bool, bool, bool]:
        has_failed = trial.learns_as_well is False or trial.outcome in ("rejected", "failed")
        return trial != tuning.best, has_failed, trial.outcome != "faster"

    return sorted((n for n in tuning.trials if not trials.is_only_screened(n)), key=standing)


def _own_files(names: tuple[str, ...]) -> Markup:
    return Markup("\n".join((PAGE / name).read_text("utf-8") for name in names))


def _shares(device: DeviceReport) -> list[tuple[str, float]]:
    assert device.ledger is not None
    shares = [(cause, ms / device.ledger.span_ms) for cause, ms in device.ledger.causes_ms.items()]
    return sorted(
        (each for each in shares if each[1] >= 0.001), key=lambda p: (p[0] != "compute", -p[1])
    )


def _compared(report: Report) -> list[DeviceReport]:
    """Of very many, those that a finding singles out, and the first of the rest."""
    judged = [each for each in report.devices if each.ledger]
    singled = {rank for each in report.findings if len(each.ranks) <= 8 for rank in each.ranks}
    chosen = sorted(judged, key=lambda each: each.rank not in singled)[:MOST_RANKS]
    return sorted(chosen, key=lambda each: each.rank) if len(judged) > 1 else []
