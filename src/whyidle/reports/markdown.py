"""A report to paste into a forum or a bug report."""

import re

from whyidle.model.comparison import Result
from whyidle.model.report import Report
from whyidle.reports import GetDetail, screen
from whyidle.reports.anonymous import anonymous
from whyidle.reports.text import printable


def render(result: Result, _get_detail: GetDetail) -> bytes:
    result = anonymous(result)
    parts = [
        f"**{_escaped(result.summary)}**",
        _fenced(screen.plain_text(result, with_summary=False)),
    ]
    if isinstance(result, Report):
        facts = [f"{name}: {value}" for name, value in result.environment.items()]
        evidence = [
            f"{each.rule}: {name} = {value}"
            for each in result.findings
            for name, value in {"share": each.share, **each.evidence}.items()
            if value is not None
        ]
        for title, lines in (("Versions and hardware", facts), ("Evidence", evidence)):
            parts += [f"{title}:", _fenced("\n".join(map(printable, lines)))] * bool(lines)
    return ("\n\n".join(parts) + "\n").encode()


def _escaped(text: str) -> str:
    return re.sub(
        r"([\\`*_\[\]<>#|~&!$@]|(?<=\w):(?=//)|(?<=www)\.)", r"\\\1", printable(text).strip()
    )


def _fenced(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text.strip(chr(10))}\n{fence}"
