"""Numbers call stacks, and journals each one the first time that it is seen."""

import itertools
import os
from types import CodeType, FrameType
from typing import Dict, List, Optional, Tuple

from .journal import Journal

PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
NO_STACK = -1
MOST_STACKS = 20000


class Stacks:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._numbers = itertools.count()
        self._stacks: Dict[Tuple[int, ...], int] = {}
        # Holding each code object keeps its id, which the keys use, from being reused.
        self._frames: Dict[Tuple[int, int], Tuple[int, CodeType]] = {}

    def capture(self, leaf: Optional[FrameType]) -> int:
        key = _key(leaf)
        number = self._stacks.get(key)
        if number is None:
            lines = _lines(leaf)
            # Another thread's stack may have moved on meanwhile, and would be misnamed for good.
            if len(self._stacks) >= MOST_STACKS or _key(leaf) != key:
                return NO_STACK
            number = self._stacks[key] = self._describe(lines)
        return number

    def _describe(self, lines: List[Tuple[CodeType, int]]) -> int:
        frames = []
        for code, line in lines:
            known = self._frames.get((id(code), line))
            if known is None:
                known = self._frames[id(code), line] = (next(self._numbers), code)
                self._journal.write("frame", known[0], code.co_filename, line, code.co_name)
            if not code.co_filename.startswith(PROBE_FOLDER):
                frames.append(known[0])
        number = next(self._numbers)
        self._journal.write("stack", number, frames[::-1])
        return number


def _key(frame: Optional[FrameType]) -> Tuple[int, ...]:
    places: List[int] = []
    while frame is not None:
        places += (id(frame.f_code), frame.f_lasti)
        frame = frame.f_back
    return tuple(places)


def _lines(frame: Optional[FrameType]) -> List[Tuple[CodeType, int]]:
    lines = []
    while frame is not None:
        lines.append((frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return lines
