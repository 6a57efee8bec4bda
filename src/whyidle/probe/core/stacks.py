"""Numbers call stacks, and journals each one the first time that it is seen."""

import dis
import gc
import itertools
import sys
from collections import deque
from operator import attrgetter, methodcaller, not_
from types import CodeType, FrameType
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Tuple

from . import records
from .journal import Journal
from .transparent import PROBE_FOLDER

NO_STACK = -1
MOST_STACKS = 20000

Place = Tuple[CodeType, int, int]  # A frame's code, instruction and line.

_call = methodcaller("__call__")


class Stacks:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.reset()

    def reset(self) -> None:
        self._numbers = itertools.count()
        self._stacks: Dict[Tuple[int, ...], int] = {}
        # Holding each code object keeps its id, which the keys use, from being reused.
        self._frames: Dict[Tuple[int, int], Tuple[int, CodeType]] = {}

    def here(self) -> int:
        """Return the number of the caller's stack."""
        return self.capture(sys._getframe(1))

    def capture(self, leaf: Optional[FrameType]) -> int:
        """Return the number of a stack of the calling thread."""
        key = _key(leaf)
        number = self._stacks.get(key)
        return self._add(key, _lines(leaf)) if number is None else number

    def number_of(self, places: List[Place]) -> int:
        """Return the number of another thread's stack, from `look_after` or `walk_other`."""
        key = tuple(part for code, instruction, _ in places for part in (id(code), instruction))
        if key in self._stacks:
            return self._stacks[key]
        return self._add(key, [(code, line or _line_before(code, at)) for code, at, line in places])

    def describe_traceback(self, entries: Any) -> int:
        """Number a stack from a traceback's entries, each a file, a line and a function."""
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
    """Return the last line before an instruction that has none, such as a loop's jump back."""
    earlier = [line for start, line in dis.findlinestarts(code) if line and start <= instruction]
    return earlier[-1] if earlier else code.co_firstlineno


def look_after(wait: Callable[[], bool], thread: int) -> Tuple[Dict[int, FrameType], List[Place]]:
    """Call `wait`, then return all threads' frames and one's stack, or nothing if it gave True.

    `wait` must be a built-in. A line of Python between it and the look would let the job take the
    GIL back, and the sample of a long call would show the line after it.
    """
    ended: List[bool] = []
    found: List[Dict[int, FrameType]] = []
    places: List[Place] = []
    looks = map(_call, itertools.compress([sys._current_frames], map(not_, ended)))
    leaves = filter(None, map(methodcaller("get", thread), found))
    looking = itertools.chain(map(found.append, looks), _walking(leaves, places))
    _run(map(ended.append, map(_call, [wait])), _without_collections(looking))
    return found.pop() if found else {}, places


def files_on_stack(leaf: FrameType) -> List[str]:
    return [code.co_filename for code, _, _ in walk_other(leaf)]


def walk_other(leaf: FrameType) -> List[Place]:
    """Return another thread's stack, read without letting that thread run."""
    places: List[Place] = []
    _run(_without_collections(_walking([leaf], places)))
    return places


def _walking(leaves: Iterable[FrameType], places: List[Place]) -> Iterator[None]:
    frames: List[FrameType] = []
    callers = itertools.takewhile(bool, map(attrgetter("f_back"), frames))
    described = map(attrgetter("f_code", "f_lasti", "f_lineno"), frames)
    return itertools.chain(
        map(frames.append, leaves), map(frames.append, callers), map(places.append, described)
    )


def _run(*steps: Iterator[Any]) -> None:
    deque(itertools.chain(*steps), maxlen=0)


def _without_collections(work: Iterator[Any]) -> Iterator[Any]:
    """Switch the garbage collector off around some work.

    Before 3.12, looking at another thread's frames can start a collection in mid-call.

    That thread then runs on, and the call deadlocks or reads a frame that has been freed. `work`
    is made of built-ins alone, so no other thread runs, or sees that collection is off.
    """
    was_on: List[bool] = []
    return itertools.chain(
        map(was_on.append, map(_call, [gc.isenabled])),
        map(_call, [gc.disable]),
        work,
        map(_call, itertools.compress([gc.enable], was_on)),
    )
