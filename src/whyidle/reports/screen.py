"""Any result as the lines of a terminal."""

import io
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from whyidle.model.checkup import Checkup
from whyidle.model.comparison import Comparison, Result
from whyidle.model.tuning import AutoRun, Tuning
from whyidle.reports import checkup, comparison, terminal, text, trials


def parts_of(result: Result, bar: str = "█░") -> Iterator[Text]:
    if isinstance(result, Comparison):
        return comparison.comparison_parts(result)
    if isinstance(result, Checkup):
        return checkup.checkup_parts(result)
    if isinstance(result, AutoRun) and not result.best:
        return terminal.report_parts(result, bar, trials.trial_parts(result))
    if isinstance(result, Tuning):
        return trials.tuning_parts(result)
    return terminal.report_parts(result, bar)


def show(result: Result, on_stderr: bool) -> None:
    console = Console(stderr=on_stderr, highlight=False, force_jupyter=False)
    text.write(parts_of(result, "█░" if console.encoding.startswith("utf") else "#."), console)


def plain_text(result: Result, with_summary: bool = True) -> str:
    page = io.StringIO()
    options = {"force_terminal": True, "force_jupyter": False, "color_system": None}
    parts = list(parts_of(result))[not with_summary :]
    text.write(parts, Console(file=page, width=text.WIDEST, **options))  # type: ignore[arg-type]
    return page.getvalue()
