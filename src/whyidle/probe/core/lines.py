"""Traces which line runs when, so that each profiled operator can be given its line."""

import sys
from types import CodeType, FrameType
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from .clock import now_ns
from .process import Process, is_standard
from .spans import Spans
from .stacks import NO_STACK, Stacks
from .transparent import PROBE_FOLDER

# Tracing slows pure Python tenfold. A function that has been seen this often is left alone.
MOST_EVENTS_PER_FUNCTION = 30000
MOST_EVENTS = 400000


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


class LineTracer:
    def __init__(self, stacks: Stacks, spans: Spans, process: Process) -> None:
        self.log: List[int] = []  # time, stack, time, stack, ...
        self.running = False
        self._stacks, self._spans = stacks, spans
        self._skipped = (PROBE_FOLDER, "<frozen", *process.framework_folders)
        self._wanted: Dict[str, bool] = {}
        self._known: Dict[Tuple[int, int], Dict[int, int]] = {}
        self._events: Dict[int, int] = {}
        self._current = NO_STACK
        self._deadline_ns = 0

    def start(self, budget_ns: int) -> bool:
        """Trace the calling thread, unless a debugger or a coverage tool already does."""
        if sys.gettrace() is not None:
            return False
        self._deadline_ns = now_ns() + budget_ns
        self.running = True
        for frame in reversed(_running_frames()):
            if self._is_wanted(frame.f_code.co_filename):
                frame.f_trace = self._follow(frame)
                self._current = self._stacks.capture(frame)
        self.log += (now_ns(), self._current)
        sys.settrace(self._on_call)
        return True

    def stop(self) -> None:
        """Stop tracing. Any thread but the caller lets go of the tracer at its next call."""
        if self.running:
            self.running = False
            self.log += (now_ns(), NO_STACK)
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
            for frame in _running_frames():
                frame.f_trace = None
                _restore_line_events(frame)

    def _is_wanted(self, file: str) -> bool:
        wanted = self._wanted.get(file)
        if wanted is None:
            wanted = self._wanted[file] = not (is_standard(file) or file.startswith(self._skipped))
        return wanted

    def _on_call(self, frame: FrameType, _event: str, _arg: Any) -> Any:
        if not self.running or now_ns() > self._deadline_ns or len(self.log) > 2 * MOST_EVENTS:
            self.stop()
            return None
        code = frame.f_code
        if self._spans.depth or not self._is_wanted(code.co_filename):
            return None
        if self._events.get(id(code), 0) > MOST_EVENTS_PER_FUNCTION:
            return None
        return self._follow(frame)

    def _follow(self, frame: FrameType) -> Callable[[FrameType, str, Any], Any]:
        caller, function = self._current, id(frame.f_code)
        lines = self._known.setdefault((caller, function), {})
        events, log = self._events, self.log

        def on_event(frame: FrameType, event: str, _arg: Any) -> Any:
            if not self.running:
                return None
            if event == "line":
                count = events[function] = events.get(function, 0) + 1
                if count > MOST_EVENTS_PER_FUNCTION and hasattr(frame, "f_trace_lines"):
                    frame.f_trace_lines = False
                stack = lines.get(frame.f_lineno)
                if stack is None:
                    stack = lines[frame.f_lineno] = self._stacks.capture(frame)
            elif event == "return":
                stack = caller
                if events.get(function, 0) > MOST_EVENTS_PER_FUNCTION:
                    _restore_line_events(frame)
            else:
                return frame.f_trace
            self._current = stack
            if len(log) <= 2 * MOST_EVENTS:
                log.extend((now_ns(), stack))
            return frame.f_trace

        return on_event


def _restore_line_events(frame: FrameType) -> None:
    if hasattr(frame, "f_trace_lines"):
        frame.f_trace_lines = True


def _running_frames() -> List[FrameType]:
    frames = []
    frame: Optional[FrameType] = sys._getframe(1).f_back
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
