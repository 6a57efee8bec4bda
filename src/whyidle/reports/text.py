"""What terminal reports share. Text from a job or a trace is never read as markup or escapes."""

import os
import textwrap
from collections.abc import Iterable
from pathlib import PurePath

from rich.console import Console
from rich.text import Text

from whyidle.model.encoding import valid_unicode

WIDEST = 100
UNWRAPPED = 1000


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in valid_unicode(text))


def line(text: str, style: str = "", indent: int = 0) -> Text:
    return Text(" " * indent + printable(text), style)


def verbatim(text: str, style: str = "") -> Text:
    """Neither wrapped nor cut, so that it can be copied."""
    return Text(printable(text), style, overflow="ignore")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def times(speedup: float) -> str:
    return f"{speedup:.1f}×" if speedup >= 1.2 else f"{speedup:.2f}×"


def short_path(path: str) -> str:
    file = path.rpartition("-packages/")[2].removeprefix(os.path.join(os.getcwd(), ""))
    return os.path.join(*PurePath(file).parts[-2:]) if len(file) > 40 else file


def columns(rows: list[list[str]]) -> list[str]:
    """The first to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def write(parts: Iterable[Text], console: Console) -> None:
    # A file or a pipe has no width, and wrapped lines there only hinder a search.
    width = min(console.width, WIDEST) if console.is_terminal else UNWRAPPED
    for part in parts:
        if part.overflow == "ignore":
            lines = [part]
        elif part.no_wrap:
            part.truncate(width, overflow="ellipsis")
            lines = [part]
        else:
            indent = " " * (len(part.plain) - len(part.plain.lstrip(" ")))
            wrapped = textwrap.wrap(
                part.plain, max(width, 20), subsequent_indent=indent, break_on_hyphens=False
            )
            lines = [Text(each, part.style) for each in wrapped or [""]]
        for each in lines:
            console.print(each, soft_wrap=True)
