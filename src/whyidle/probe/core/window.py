"""A few steps under the framework's own profiler. In eager code, the first ones trace lines too."""

import os
import threading
from typing import Any

from . import records
from .clock import now_ns, unix_offset_ns
from .heap import give_back_free_memory, resident_bytes
from .ranks import is_one_of_several
from .thread_callback import ThreadCallback
from .watch import PLAIN, PROFILED, RECOVERING, TRACED, WARM_UP_STEPS

EARLIEST_STEP = 10
LATEST_STEP = 16
SHORT_RUN_STEPS = 30
CALLS_RANGE = (2, 7)
TRACED_CALLS = 2
# Each part of the window ends early once it has taken this long.
BUDGETS_NS = {TRACED: 100000000, PROFILED: 300000000}
# The whole window ends early once it has cost this much.
LONGEST_DELAY_NS = 2000000000
MOST_GROWTH_BYTES = 256 * 2**20
OVERDUE_CALLS, PROFILER_START_UP_NS = 8, 10000000000
RECOVERY_RANGE = (2, 17)
HANDOVER_PATIENCE_S = 10.0
# Input inside a graph is seen only here, and a queue that was filled at the start hides it for a
# while. So the window opens again when steps have become this much slower.
SLOWDOWN = 1.6
MOST_WINDOWS = 3
FEWEST_CALLS_COMPARED = 4
SHORTEST_COMPARISON_NS = 200000000


class Window:
    def __init__(self, loop: Any, light: bool) -> None:
        self.is_open = False  # Until the steps after it have recovered.
        self.was_opened = self.wanted_elsewhere = False
        self._loop = loop
        self._watch = loop.watch
        self._windows_left = 0 if light else MOST_WINDOWS
        self._profiling = self._starting = self._job_profiles = False
        self._closed = threading.Event()
        self._lock = threading.RLock()
        self._close_on_its_thread = ThreadCallback(self._close_if_safe)
        self._thread = self._calls = self._calls_left = self._part_calls = 0
        self._first_step = self._opened = 0
        self._mark = (0, 0)  # The calls so far and the time, to measure the pace from.
        self._call_ns = 0.0  # Just before the last window.

    def allow(self, is_allowed: bool) -> None:
        self._windows_left = MOST_WINDOWS if is_allowed and not self._job_profiles else 0

    def begin_anew(self) -> None:
        """What follows is unlike what came before, and gets a window of its own."""
        self.was_opened, self._first_step = False, self._watch.steps
        self._set_mark()

    def abandon(self) -> None:
        self.close()
        if not self._profiling:
            self.is_open, self._watch.phase = False, PLAIN

    def yield_to_job(self, *_call: Any) -> None:
        """Call this before the job starts a profiler. Two at once fail, or crash the process."""
        with self._lock:
            if self._starting:
                return
            if self._windows_left and not self.was_opened:
                self._give_up("the job runs a profiler of its own; explain that one's trace")
            self._windows_left, self._job_profiles = 0, True
        if self._profiling and self._loop.runtime.is_busy():
            self._loop.drain()
        self._ask_to_close()
        if self._profiling:
            self._closed.wait(HANDOVER_PATIENCE_S + 2 * self._call_ns / 1e9)

    def _ask_to_close(self) -> None:
        self.close()
        if self._profiling and not self.wanted_elsewhere:
            self.wanted_elsewhere = True
            self._close_on_its_thread.request()

    def _close_if_safe(self) -> None:
        if self.wanted_elsewhere or self._loop.runtime.can_switch_profiler():
            self.close()

    def _close_if_steps_have_ended(self) -> None:
        """On the sampler's thread. What follows a job's last step must not fill its memory."""
        late_ns = now_ns() - self._watch.step_start_ns - OVERDUE_CALLS * self._call_ns
        patience_ns = LONGEST_DELAY_NS if self._calls else PROFILER_START_UP_NS
        if self._profiling and late_ns > patience_ns and self._has_grown():
            self._close_on_its_thread.request()

    def _give_up(self, reason: str) -> None:
        self._windows_left = 0
        self._watch.journal.note("No steps were profiled: %s." % reason)

    def advance(self) -> None:
        """Call this between steps."""
        loop = self._loop
        if loop.training_calls == WARM_UP_STEPS:
            self._set_mark()
        if not loop.runtime.can_switch_profiler():
            return
        self._calls, self._calls_left = self._calls + 1, self._calls_left - 1
        if not self.is_open:
            if self._windows_left and (self._has_slowed() if self.was_opened else self._is_due()):
                loop.separate_steps()
                with self._lock:
                    self._open()
        elif not self._profiling:
            if self._calls_left <= 0:
                loop.separate_steps()
                self.is_open, self._watch.phase = False, PLAIN
                self._set_mark()
        elif self.wanted_elsewhere or self._thread != threading.get_ident():
            self._ask_to_close()
        else:
            self._end_part_if_due()

    def _set_mark(self) -> None:
        self._mark = (self._loop.training_calls, now_ns() - self._watch.claimed_ns)

    def _since_mark(self) -> Any:
        took_ns = now_ns() - self._watch.claimed_ns - self._mark[1]
        return max(self._loop.training_calls - self._mark[0], 1), took_ns

    def _is_due(self) -> bool:
        loop, watch = self._loop, self._watch
        if loop.inference.awaits_training:
            return False
        if loop.compiled or loop.training_calls <= WARM_UP_STEPS:
            # One that compiles at every step gets its window all the same.
            return bool(loop.training_calls > 2 * EARLIEST_STEP)
        earliest, latest = EARLIEST_STEP, LATEST_STEP
        if 0 < loop.step_limit < SHORT_RUN_STEPS:
            earliest = latest = min(earliest, loop.step_limit // 2)
        steps = watch.steps - self._first_step
        if steps < earliest or is_one_of_several():
            # Ranks are compared step by step, so they must profile the same ones.
            return bool(steps >= earliest)
        # New workers close the window, so let it begin where their epoch does.
        loader = loop.runtime.training_loader()
        if loader and not loader.persistent and loader.epoch_batches:
            left = loader.epoch_batches - loader.position
            if left < min(CALLS_RANGE[1], loader.epoch_batches - 2) and steps < 2 * LATEST_STEP:
                return False
        return bool(steps >= latest or watch.recent_step_ns[-1] < 2 * watch.typical_step_ns())

    def _has_slowed(self) -> bool:
        calls, took_ns = self._since_mark()
        if self._loop.compiled or not self._loop.facts.get("input_in_graph"):
            return False
        if calls < FEWEST_CALLS_COMPARED or took_ns < SHORTEST_COMPARISON_NS:
            return False
        if took_ns / calls > SLOWDOWN * self._call_ns:
            return True
        self._set_mark()
        return False

    def _open(self) -> None:
        loop, watch, runtime = self._loop, self._watch, self._loop.runtime
        if not self._windows_left:
            return None
        obstacle = runtime.profiler_obstacle()
        if obstacle:
            return self._give_up(obstacle)
        calls, took_ns = self._since_mark()
        self._call_ns, self._calls = took_ns / calls, 0
        self._windows_left, self._opened = self._windows_left - 1, self._opened + 1
        self._folder = watch.journal.path(".window%d" % self._opened)
        watch.sampler.stop()
        self._resident_bytes, self._opened_ns = resident_bytes(), now_ns()
        self.was_opened = self._starting = True
        try:
            os.mkdir(self._folder)
            runtime.start_profiler(self._folder)
        finally:
            self._starting = False
        self._profiling = self.is_open = True
        self._thread, self._unix_offset_ns = threading.get_ident(), unix_offset_ns()
        loader = runtime.training_loader()
        # Workers fill their queue meanwhile, which makes the next steps look too fast.
        self._queue_depth = loader.queue_depth if loader else 0
        if not runtime.is_eager:
            return self._begin_part(
                PROFILED, CALLS_RANGE[not 0 < loop.step_limit < SHORT_RUN_STEPS]
            )
        self._close_on_its_thread.install()
        watch.sampler.on_waking = self._close_if_steps_have_ended
        is_short = 0 < loop.step_limit < LATEST_STEP or (loader and 0 < loader.epoch_batches < 6)
        self._begin_part(TRACED, 1 if is_short else TRACED_CALLS)
        runtime.trace_modules(True)
        if not watch.tracer.start(LONGEST_DELAY_NS // 2 + 4 * watch.typical_step_ns()):
            watch.journal.note("Lines were not traced: a debugger or coverage tool is tracing.")
        return None

    def _begin_part(self, phase: int, calls: int) -> None:
        self._watch.phase, self._calls_left, self._part_calls = phase, calls, calls
        self._watch.step_start_ns = self._part_start_ns = now_ns()

    def _end_part_if_due(self) -> None:
        loop, watch = self._loop, self._watch
        took_ns, usual_ns = now_ns() - self._part_start_ns, watch.typical_step_ns()
        if not loop.runtime.has_device_clock:  # The device may be far behind the host.
            usual_ns = int(self._call_ns)
            took_ns = max(took_ns, (self._part_calls - self._calls_left) * usual_ns)
        budget_ns = max(BUDGETS_NS[watch.phase], loop.runtime.shortest_window_ns())
        is_over = self._calls_left <= 0 or took_ns > budget_ns
        # A GPU's first profiled step holds CUPTI's start-up, so there one step is never enough.
        may_end = self._calls >= CALLS_RANGE[0]
        if watch.phase == TRACED:
            may_end = loop.settings.get("device") == "cpu"
        if may_end and (self._has_grown() or took_ns > 2 * usual_ns + LONGEST_DELAY_NS):
            self._close_after_step()
        elif is_over and watch.phase == TRACED:
            watch.tracer.stop()
            loop.runtime.trace_modules(False)
            self._begin_part(PROFILED, CALLS_RANGE[1] - TRACED_CALLS)
        elif is_over and may_end and (self._calls_left <= 0 or took_ns > 1.8 * usual_ns):
            self._close_after_step()

    def _has_grown(self) -> bool:
        return resident_bytes() - self._resident_bytes > MOST_GROWTH_BYTES

    def _close_after_step(self) -> None:
        self._loop.separate_steps()
        self.close()

    def close(self, job_goes_on: bool = True) -> None:
        watch, runtime = self._watch, self._loop.runtime
        with self._lock:
            if not (self._profiling and runtime.can_stop_profiler_here()):
                return
            self._profiling = self.wanted_elsewhere = False
        self._close_on_its_thread.remove()
        watch.tracer.stop()
        runtime.trace_modules(False)
        watch.phase = RECOVERING
        self._calls_left = min(max(1 + self._queue_depth, RECOVERY_RANGE[0]), RECOVERY_RANGE[1])
        try:
            runtime.stop_profiler(self._folder, job_goes_on and not self._job_profiles)
            if self._has_grown():
                give_back_free_memory()
            folder, times_ns = (
                os.path.basename(self._folder),
                (self._opened_ns, self._unix_offset_ns),
            )
            watch.journal.write(records.Window(folder, *times_ns, watch.tracer.log))
        except Exception as error:
            self._loop.hooks.fail("window", error)
        finally:
            del watch.tracer.log[:]
            self._closed.set()

    def disown(self) -> None:
        """In a forked child, a running profiler is the parent's."""
        self._lock = threading.RLock()
        if self.was_opened:
            self._windows_left = 0
        if self._profiling:
            self._watch.tracer.stop()
            self._close_on_its_thread.remove()
        self.is_open = self._profiling = False
