"""A few steps under the framework's own profiler."""

import os
import threading
from typing import Any, Dict

from ..clock import now_ns, unix_offset_ns
from ..hooks import Args
from ..watch import PLAIN, PROFILED, RECOVERING, WARM_UP_STEPS

EARLIEST_STEP = 10
PROFILED_CALLS = (2, 8)
PROFILED_BUDGET_NS = 500000000
RECOVERY_CALLS = 2
# Input inside the graph is seen only here, and a queue that was filled at the start hides it for
# a while. So the window opens again when steps have become this much slower.
SLOWDOWN = 1.6
MOST_WINDOWS = 3
FEWEST_CALLS_COMPARED = 4
SHORTEST_COMPARISON_NS = 200000000


class Window:
    def __init__(self, loop: Any, light: bool) -> None:
        self.is_open = False  # Until the steps after it have recovered.
        self._loop = loop
        self._watch = loop.watch
        self._windows_left = 0 if light else MOST_WINDOWS
        self._folder = ""
        self._profiling = self._starting = self._due = False
        self._lock = threading.RLock()
        self._calls_left = 0
        self._mark = (0, 0)
        self._call_ns = 0.0  # Just before the last window.

    def yield_to_job(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        """Call this before the job starts a profiler, which would fail beside ours."""
        if self._starting:
            return
        if self._windows_left == MOST_WINDOWS:
            reason = "the job runs a profiler of its own; explain that one's trace"
            self._watch.journal.note("No profiler window was opened: %s." % reason)
        self._windows_left = 0
        if self._profiling:
            self._loop.runtime.drain()
            self._loop.give_backlog_to_last_step(self._loop.runtime)
        self.close()

    def turns_now(self) -> bool:
        """Whether the call that is ending is the last before, in or just after the window."""
        if self.is_open:
            return self._calls_left <= 1
        self._due = bool(self._windows_left) and self._is_due()
        return self._due

    def _is_due(self) -> bool:
        loop = self._loop
        calls = loop.training_calls - self._mark[0]
        if loop.compiled or loop.training_calls <= WARM_UP_STEPS:
            # One that compiles at every step gets its window all the same.
            return bool(loop.training_calls > 2 * EARLIEST_STEP and not self._folder)
        if not self._folder:
            earliest = min(EARLIEST_STEP, loop.step_limit // 2 or EARLIEST_STEP)
            return bool(self._watch.steps + 1 >= earliest)
        took_ns = self._own_clock_ns() - self._mark[1]
        if calls < FEWEST_CALLS_COMPARED or took_ns < SHORTEST_COMPARISON_NS:
            return False
        if loop.facts.get("input_in_graph") and took_ns / calls > SLOWDOWN * self._call_ns:
            return True
        self._set_mark()
        return False

    def _own_clock_ns(self) -> int:
        return int(now_ns() - self._watch.claimed_ns)

    def _set_mark(self) -> None:
        self._mark = (self._loop.training_calls, self._own_clock_ns())

    def advance(self) -> None:
        self._calls_left -= 1
        if self._loop.training_calls == WARM_UP_STEPS:
            self._set_mark()
        elif not self.is_open:
            if self._due:
                self._open()
        elif self._calls_left <= 0 and self._profiling:
            self.close()
        elif self._calls_left <= 0:
            self.is_open, self._watch.phase = False, PLAIN
            self._set_mark()

    def _open(self) -> None:
        loop, watch = self._loop, self._watch
        calls = max(loop.training_calls - self._mark[0], 1)
        self._call_ns = max((self._own_clock_ns() - self._mark[1]) / calls, 1)
        fewest, most = PROFILED_CALLS
        if 0 < loop.step_limit < 30:
            most = fewest
        with self._lock:
            self._due = False
            if not self._windows_left:
                return
            self._windows_left -= 1
            self._folder = watch.journal.path(".window%d" % (MOST_WINDOWS - self._windows_left))
            watch.sampler.stop()
            origin_ns, self._starting = now_ns(), True
            try:
                os.mkdir(self._folder)
                loop.runtime.start_profiler(self._folder)
            except BaseException:
                self._windows_left = 0
                raise
            finally:
                self._starting = False
            self._profiling = self.is_open = True
        self._calls_left = min(max(int(PROFILED_BUDGET_NS / self._call_ns), fewest), most)
        self._origins = (origin_ns, unix_offset_ns())
        watch.phase, watch.step_start_ns = PROFILED, now_ns()

    def close(self) -> None:
        with self._lock:
            if not self._profiling:
                return
            self._profiling = False
            self._watch.phase, self._calls_left = RECOVERING, RECOVERY_CALLS
            self._loop.runtime.stop_profiler(self._folder)
        self._watch.journal.write("window", "closed", self._origins[1])
        self._watch.journal.write("profile", os.path.basename(self._folder), *self._origins)

    def disown(self) -> None:
        """In a forked child, a running profiler is the parent's."""
        self._lock = threading.RLock()
        if self._folder:
            self._windows_left = 0
        self.is_open = self._profiling = False
