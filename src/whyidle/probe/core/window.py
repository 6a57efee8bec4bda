"""A few steps under the framework's own profiler. In eager code, the first ones trace lines too."""

import os
import threading
from typing import Any, Tuple

from . import records
from .clock import now_ns, unix_offset_ns
from .heap import give_back_free_memory, resident_bytes
from .lines import LineTracer
from .ranks import is_one_of_several
from .readings import Readings
from .sampling import Sampling
from .steps import PLAIN, PROFILED, RECOVERING, TRACED, WARM_UP_STEPS
from .thread_callback import ThreadCallback
from .watch import Watch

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
    def __init__(self, watch: Watch, readings: Readings, sampling: Sampling, light: bool) -> None:
        self.is_open = False  # Until the steps after it have recovered.
        self.was_opened = self.wanted_elsewhere = False
        self._watch, self._steps = watch, watch.steps
        self._readings, self._sampling = readings, sampling
        self._tracer = LineTracer(watch.stacks, watch.spans, watch.process)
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
        """Give the steps that follow a window of their own."""
        self.was_opened, self._first_step = False, self._steps.count
        self._set_mark()

    def abandon(self) -> None:
        self.close()
        if not self._profiling:
            self.is_open, self._steps.phase = False, PLAIN

    def yield_to_job(self, *_call: Any) -> None:
        """Close the window before the job starts a profiler. Two at once can crash the process."""
        with self._lock:
            if self._starting:
                return
            if self._windows_left and not self.was_opened:
                self._give_up("the job runs a profiler of its own; explain that one's trace")
            self._windows_left, self._job_profiles = 0, True
        if self._profiling and self._watch.runtime.is_busy():
            self._watch.drain()
        self._ask_to_close()
        if self._profiling:
            self._closed.wait(HANDOVER_PATIENCE_S + 2 * self._call_ns / 1e9)

    def _ask_to_close(self) -> None:
        self.close()
        if self._profiling and not self.wanted_elsewhere:
            self.wanted_elsewhere = True
            self._close_on_its_thread.request()

    def _close_if_safe(self) -> None:
        if self.wanted_elsewhere or self._watch.runtime.can_switch_profiler():
            self.close()

    def _close_if_steps_have_ended(self) -> None:
        """From the sampler's thread, close a window that grows after the job's last step."""
        late_ns = now_ns() - self._steps.start_ns - OVERDUE_CALLS * self._call_ns
        patience_ns = LONGEST_DELAY_NS if self._calls else PROFILER_START_UP_NS
        if self._profiling and late_ns > patience_ns and self._has_grown():
            self._close_on_its_thread.request()

    def _give_up(self, reason: str) -> None:
        self._windows_left = 0
        self._watch.journal.note("No steps were profiled: %s." % reason)

    def advance(self, may_open: bool) -> None:
        """Open the window, move it on or close it, as is due between these two steps."""
        watch = self._watch
        if self._steps.calls == WARM_UP_STEPS:
            self._set_mark()
        if not watch.runtime.can_switch_profiler():
            return
        self._calls, self._calls_left = self._calls + 1, self._calls_left - 1
        if not self.is_open:
            is_due = self._has_slowed if self.was_opened else self._is_due
            if self._windows_left and may_open and is_due():
                watch.separate_steps()
                with self._lock:
                    self._open()
        elif not self._profiling:
            if self._calls_left <= 0:
                watch.separate_steps()
                self.is_open, self._steps.phase = False, PLAIN
                self._set_mark()
        elif self.wanted_elsewhere or self._thread != threading.get_ident():
            self._ask_to_close()
        else:
            self._end_part_if_due()

    def _set_mark(self) -> None:
        self._mark = (self._steps.calls, now_ns() - self._watch.spans.claimed_ns)

    def _since_mark(self) -> Tuple[int, int]:
        took_ns = now_ns() - self._watch.spans.claimed_ns - self._mark[1]
        return max(self._steps.calls - self._mark[0], 1), took_ns

    def _is_due(self) -> bool:
        watch = self._watch
        if self._steps.compiled or self._steps.calls <= WARM_UP_STEPS:
            # One that compiles at every step gets its window all the same.
            return bool(self._steps.calls > 2 * EARLIEST_STEP)
        earliest, latest = EARLIEST_STEP, LATEST_STEP
        if 0 < self._steps.limit < SHORT_RUN_STEPS:
            earliest = latest = min(earliest, self._steps.limit // 2)
        steps = self._steps.count - self._first_step
        if steps < earliest or is_one_of_several():
            # Ranks are compared step by step, so they must profile the same ones.
            return bool(steps >= earliest)
        # New workers close the window, so let it begin where their epoch does.
        epoch = watch.runtime.worker_epoch()
        if epoch and not epoch.is_persistent and epoch.batches:
            left = epoch.batches - epoch.position
            if left < min(CALLS_RANGE[1], epoch.batches - 2) and steps < 2 * LATEST_STEP:
                return False
        return bool(steps >= latest or self._steps.recent_ns[-1] < 2 * self._steps.typical_ns())

    def _has_slowed(self) -> bool:
        calls, took_ns = self._since_mark()
        if self._steps.compiled or not self._readings.facts.get("input_in_graph"):
            return False
        if calls < FEWEST_CALLS_COMPARED or took_ns < SHORTEST_COMPARISON_NS:
            return False
        if took_ns / calls > SLOWDOWN * self._call_ns:
            return True
        self._set_mark()
        return False

    def _open(self) -> None:
        watch, runtime = self._watch, self._watch.runtime
        if not self._windows_left:
            return None
        obstacle = runtime.profiler_obstacle()
        if obstacle:
            return self._give_up(obstacle)
        calls, took_ns = self._since_mark()
        self._call_ns, self._calls = took_ns / calls, 0
        self._windows_left, self._opened = self._windows_left - 1, self._opened + 1
        self._folder = watch.journal.path(".window%d" % self._opened)
        self._sampling.stop()
        self._resident_bytes, self._opened_ns = resident_bytes(), now_ns()
        self.was_opened = self._starting = True
        try:
            os.mkdir(self._folder)
            runtime.start_profiler(self._folder)
        finally:
            self._starting = False
        self._profiling = self.is_open = True
        self._tracer = LineTracer(watch.stacks, watch.spans, watch.process)
        self._thread, self._unix_offset_ns = threading.get_ident(), unix_offset_ns()
        epoch = runtime.worker_epoch()
        # Workers fill their queue meanwhile, which makes the next steps look too fast.
        self._queue_depth = epoch.queue_depth if epoch else 0
        if not runtime.is_eager:
            return self._begin_part(
                PROFILED, CALLS_RANGE[not 0 < self._steps.limit < SHORT_RUN_STEPS]
            )
        self._close_on_its_thread.install()
        self._sampling.sampler.on_waking = self._close_if_steps_have_ended
        is_short = 0 < self._steps.limit < LATEST_STEP or (epoch and 0 < epoch.batches < 6)
        self._begin_part(TRACED, 1 if is_short else TRACED_CALLS)
        runtime.trace_modules(True)
        if not self._tracer.start(LONGEST_DELAY_NS // 2 + 4 * self._steps.typical_ns()):
            watch.journal.note("Lines were not traced: a debugger or coverage tool is tracing.")
        return None

    def _begin_part(self, phase: int, calls: int) -> None:
        self._steps.phase, self._calls_left, self._part_calls = phase, calls, calls
        self._steps.start_ns = self._part_start_ns = now_ns()

    def _end_part_if_due(self) -> None:
        watch = self._watch
        took_ns, usual_ns = now_ns() - self._part_start_ns, self._steps.typical_ns()
        if not watch.runtime.has_device_clock:  # The device may be far behind the host.
            usual_ns = int(self._call_ns)
            took_ns = max(took_ns, (self._part_calls - self._calls_left) * usual_ns)
        budget_ns = max(BUDGETS_NS[self._steps.phase], watch.runtime.shortest_window_ns())
        is_over = self._calls_left <= 0 or took_ns > budget_ns
        # A GPU's first profiled step holds CUPTI's start-up, so there one step is never enough.
        may_end = self._calls >= CALLS_RANGE[0]
        if self._steps.phase == TRACED:
            may_end = self._readings.settings.get("device") == "cpu"
        if may_end and (self._has_grown() or took_ns > 2 * usual_ns + LONGEST_DELAY_NS):
            self._close_after_step()
        elif is_over and self._steps.phase == TRACED:
            self._tracer.stop()
            watch.runtime.trace_modules(False)
            self._begin_part(PROFILED, CALLS_RANGE[1] - TRACED_CALLS)
        elif is_over and may_end and (self._calls_left <= 0 or took_ns > 1.8 * usual_ns):
            self._close_after_step()

    def _has_grown(self) -> bool:
        return resident_bytes() - self._resident_bytes > MOST_GROWTH_BYTES

    def _close_after_step(self) -> None:
        self._watch.separate_steps()
        self.close()

    def close(self, job_goes_on: bool = True) -> None:
        watch, runtime = self._watch, self._watch.runtime
        with self._lock:
            if not (self._profiling and runtime.can_stop_profiler_here()):
                return
            self._profiling = self.wanted_elsewhere = False
        self._close_on_its_thread.remove()
        self._tracer.stop()
        runtime.trace_modules(False)
        self._steps.phase = RECOVERING
        self._calls_left = min(max(1 + self._queue_depth, RECOVERY_RANGE[0]), RECOVERY_RANGE[1])
        try:
            runtime.stop_profiler(self._folder, job_goes_on and not self._job_profiles)
            if self._has_grown():
                give_back_free_memory()
            folder, times_ns = (
                os.path.basename(self._folder),
                (self._opened_ns, self._unix_offset_ns),
            )
            watch.journal.write(records.Window(folder, *times_ns, self._tracer.log))
        except Exception as error:
            self._watch.hooks.fail("window", error)
        finally:
            del self._tracer.log[:]
            self._closed.set()

    def disown(self) -> None:
        """In a forked child, let go of a running profiler, which is the parent's."""
        self._lock = threading.RLock()
        if self.was_opened:
            self._windows_left = 0
        if self._profiling:
            self._tracer.stop()
            self._close_on_its_thread.remove()
        self.is_open = self._profiling = False
