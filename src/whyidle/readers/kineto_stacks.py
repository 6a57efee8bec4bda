"""The Python stacks of a PyTorch trace. They name files on another machine: none is opened."""

import re
import sys
from functools import lru_cache

import numpy as np

from whyidle.model.columns import ABSENT, Ints
from whyidle.model.stacks import Frame, Origin, Stacks
from whyidle.model.timeline import Lines

_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.*)")


@lru_cache(maxsize=2**16)
def _parse(text: str) -> Frame | None:
    match = _FRAME.fullmatch(text) if len(text) < 4096 else None
    if match:
        return Frame(match[1], int(match[2]), match[3], _origin(match[1]))
    if text == "<built-in function collect>":
        return Frame("<built-in>", 0, "collect", "standard")
    return None


def _origin(file: str) -> Origin:
    """Newer traces cut off the part of a path that is on sys.path."""
    inside = file.rpartition("-packages/")[2]
    package = inside.split("/")[0].removesuffix(".py")
    if package in ("torch", "numpy"):
        return "framework"
    if inside != file:
        return "library"
    if file.startswith("<") or package in sys.stdlib_module_names or "/lib/python" in file:
        return "standard"
    return "library" if "/" in file and not file.startswith(("/", ".")) else "user"


def from_calls(start_ns: Ints, end_ns: Ints, names: list[str], stacks: Stacks) -> Lines:
    """From nested `python_function` events, sorted by start."""
    rows: list[tuple[int, int]] = []
    running = [(np.iinfo(np.int64).max, ABSENT)]

    def finish_until(now_ns: int) -> None:
        while len(running) > 1 and running[-1][0] <= now_ns:
            rows.append((running.pop()[0], running[-1][1]))

    for start, end, name in zip(start_ns.tolist(), end_ns.tolist(), names, strict=True):
        frame = _parse(name)
        if frame is not None:
            finish_until(start)
            running.append((min(end, running[-1][0]), stacks.push(running[-1][1], frame)))
            rows.append((start, running[-1][1]))
    finish_until(running[0][0])
    return Lines.from_rows(rows)


def from_operators(start_ns: Ints, call_stacks: list[str], stacks: Stacks) -> Lines:
    """From the `Call stack` of each operator, which lists the innermost frame first."""
    numbers = {
        text: stacks.add([frame for part in text.split(";")[::-1] if (frame := _parse(part))])
        for text in dict.fromkeys(call_stacks)
    }
    return Lines(start_ns, np.array([numbers[text] for text in call_stacks], dtype=np.int64))
