"""Numbers call stacks, and journals each one the first time that it is seen."""

import dis
import gc
import itertools
import sys
from collections import deque
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, Dict, Iterator, List, Optional, Tuple

from . import records
from .journal import Journal
from .transparent import PROBE_FOLDER

NO_STACK = -1
MOST_STACKS = 20000

_call = methodcaller("__call__")


class Stacks:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._numbers = itertools.count()
        self._stacks: Dict[Tuple[int, ...], int] = {}
        # Holding each code object keeps its id, which the keys use, from being reused.
        self._frames: Dict[Tuple[int, int], Tuple[int, CodeType]] = {}

    def capture(self, leaf: Optional[FrameType]) -> int:
        """Of the calling thread."""
        key = _key(leaf)
        number = self._stacks.get(key)
        return self._add(key, _lines(leaf)) if number is None else number

    def number_of(self, places: List[Tuple[CodeType, int, int]]) -> int:
        """Of another thread's, from `walk_other`."""
        key = tuple(part for code, instruction, _ in places for part in (id(code), instruction))
        if key in self._stacks:
            return self._stacks[key]
        return self._add(key, [(code, line or _line_before(code, at)) for code, at, line in places])

    def describe_traceback(self, entries: Any) -> int:
        """Of a stack that is long gone. Each entry begins with its file, line and function."""
        frames = []
        for entry in entries:
            if not entry[0].startswith(PROBE_FOLDER):
                frames.append(next(self._numbers))
                self._journal.write(records.Frame(frames[-1], entry[0], entry[1], entry[2]))
        number = next(self._numbers)
        self._journal.write(records.Stack(number, frames))
        return number

    def _add(self, key: Tuple[int, ...], lines: List[Tuple[CodeType, int]]) -> int:
        if len(self._stacks) >= MOST_STACKS:
            return NO_STACK
        number = self._stacks[key] = self._describe(lines)
        return number

    def _describe(self, lines: List[Tuple[CodeType, int]]) -> int:
        frames = []
        for code, line in lines:
            known = self._frames.get((id(code), line))
            if known is None:
                known = self._frames[id(code), line] = (next(self._numbers), code)
                self._journal.write(records.Frame(known[0], code.co_filename, line, code.co_name))
            if not code.co_filename.startswith(PROBE_FOLDER):
                frames.append(known[0])
        number = next(self._numbers)
        self._journal.write(records.Stack(number, frames[::-1]))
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
        lines.append((frame.f_code, frame.f_lineno or _line_before(frame.f_code, frame.f_lasti)))
        frame = frame.f_back
    return lines


def _line_before(code: CodeType, instruction: int) -> int:
    """The jump back to a loop's head may have no line, and is where a long line is first seen."""
    earlier = [line for start, line in dis.findlinestarts(code) if line and start <= instruction]
    return earlier[-1] if earlier else code.co_firstlineno


def frames_of_all_threads() -> Dict[int, FrameType]:
    found: List[Dict[int, FrameType]] = []
    _without_collections(map(found.append, map(_call, [sys._current_frames])))
    return found[0]


def files_on_stack(leaf: FrameType) -> List[str]:
    return [code.co_filename for code, _, _ in walk_other(leaf)]


def walk_other(leaf: FrameType) -> List[Tuple[CodeType, int, int]]:
    """The code, instruction and line of each frame, all from one moment."""
    frames: List[FrameType] = [leaf]
    places: List[Tuple[CodeType, int, int]] = []
    callers = itertools.takewhile(bool, map(attrgetter("f_back"), frames))
    described = map(attrgetter("f_code", "f_lasti", "f_lineno"), frames)
    _without_collections(
        itertools.chain(map(frames.append, callers), map(places.append, described))
    )
    return places


def _without_collections(work: Iterator[Any]) -> None:
    """Before 3.12, looking at another thread's frames can start a collection in mid-call.

    That thread then runs on, and the call deadlocks or reads a frame that has been freed. `work`
    is made of built-ins alone, so no other thread runs, or sees that collection is off.
    """
    was_on: List[bool] = []
    steps = itertools.chain(
        map(was_on.append, map(_call, [gc.isenabled])),
        map(_call, [gc.disable]),
        work,
        map(_call, itertools.compress([gc.enable], was_on)),
    )
    deque(steps, maxlen=0)
