"""The one short stretch of torch's profiler: first with lines traced, then alone."""

import threading
from typing import Any, Callable, Dict, Optional

import torch

from ..clock import now_ns, unix_offset_ns
from ..heap import give_back_free_memory, resident_bytes
from ..hooks import Args, Hooks
from ..ranks import is_one_of_several
from ..thread_callback import ThreadCallback
from ..watch import PLAIN, PROFILED, RECOVERING, TRACED, WARM_UP_STEPS, Watch
from .profiler import Profiler

EARLIEST_STEP = 10
LATEST_STEP = 16
TRACED_STEPS = 2
PROFILED_STEPS = 5
# Each part of the window ends early once it has taken this long.
TRACED_BUDGET_NS = 100000000
PROFILED_BUDGET_NS = 300000000
# The whole window ends early once it has cost this much.
LONGEST_DELAY_NS = 2000000000
MOST_GROWTH_BYTES = 256 * 2**20
MOST_RECOVERY_STEPS = 16
HANDOVER_PATIENCE_S = 10.0


class Window:
    def __init__(
        self, watch: Watch, hooks: Hooks, step_limit: int, gpu: Callable[[], Optional[int]]
    ) -> None:
        self._watch = watch
        self._hooks = hooks
        self._gpu = gpu
        self._step_limit = step_limit
        self.busy = True  # Whether steps still concern it.
        self.wanted_elsewhere = False
        # Kept for good: a range that began under it may end under the job's own profiler.
        self._profiler: Any = None
        self._open = self._job_profiles = False
        self._closed = threading.Event()
        self._lock = threading.RLock()
        self._close_on_its_thread = ThreadCallback(self.close)
        self._thread = 0
        self._steps_left = 0
        self._part_start_ns = 0
        self._queue_depth = 0
        self._resident_bytes = 0

    def install(self) -> None:
        profiler = torch.autograd.profiler
        for owner, name in (
            (profiler.profile, "_prepare_trace"),
            (profiler.emit_nvtx, "__enter__"),
            (getattr(profiler, "emit_itt", None), "__enter__"),
            (torch.autograd.profiler_legacy.profile, "__enter__"),
        ):
            if owner is not None:
                self._hooks.patch("window", owner, name, self._yield_to_job)

    def _yield_to_job(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        """Two profilers at once crash the process, and a warming-up one cannot be detected."""
        if self._profiler is not None and args[0] is self._profiler.session:
            return
        with self._lock:
            if self.busy and self._profiler is None:
                self._give_up("the job runs a profiler of its own; explain that one's trace")
        self._job_profiles = True
        self._ask_to_close()
        if self._open:
            self._closed.wait(HANDOVER_PATIENCE_S + 2 * self._watch.typical_step_ns() / 1e9)

    def _ask_to_close(self) -> None:
        self.close()
        if self._open and not self.wanted_elsewhere:
            self.wanted_elsewhere = True
            self._close_on_its_thread.request()

    def _give_up(self, reason: str) -> None:
        self.busy = False
        self._watch.journal.note("No profiler window was opened: %s." % reason)

    def advance(self, loaders: Any) -> None:
        """Called between steps, outside every range that torch itself opens."""
        watch = self._watch
        self._steps_left -= 1
        if self._profiler is None:
            if self._is_time_to_open(loaders.training):
                with self._lock:
                    if self.busy:
                        self._start(loaders.training)
        elif not self._open:
            if self._steps_left <= 0:
                watch.phase = PLAIN
                self.busy = False
        elif self.wanted_elsewhere or self._thread != threading.get_ident():
            self._ask_to_close()
        else:
            self._end_part_if_due()

    def _end_part_if_due(self) -> None:
        watch = self._watch
        took_ns, typical_ns = now_ns() - self._part_start_ns, watch.typical_step_ns()
        # A GPU's first profiled step holds CUPTI's start-up, so there one step is never enough.
        may_end = watch.phase == PROFILED or self._gpu() is None
        if may_end and (self._has_grown() or took_ns > 2 * typical_ns + LONGEST_DELAY_NS):
            self.close()
        elif watch.phase == TRACED:
            if self._steps_left <= 0 or took_ns > TRACED_BUDGET_NS:
                watch.tracer.stop()
                self._begin_part(PROFILED, PROFILED_STEPS)
        elif self._steps_left <= 0 or took_ns > max(PROFILED_BUDGET_NS, 1.8 * typical_ns):
            self.close()

    def _has_grown(self) -> bool:
        return resident_bytes() - self._resident_bytes > MOST_GROWTH_BYTES

    def _is_time_to_open(self, loader: Any) -> bool:
        watch = self._watch
        earliest, latest = EARLIEST_STEP, LATEST_STEP
        if 0 < self._step_limit < 30:
            earliest = latest = max(WARM_UP_STEPS + 1, min(earliest, self._step_limit // 2))
        if watch.steps < earliest:
            return False
        if is_one_of_several():
            return True  # Ranks are compared step by step, so they must profile the same ones.
        # New workers close the window, so let it begin where their epoch does.
        if loader is not None and loader.workers and not loader.persistent and loader.epoch_batches:
            left = loader.epoch_batches - loader.position
            cut_short = left < min(TRACED_STEPS + PROFILED_STEPS, loader.epoch_batches - 2)
            if cut_short and watch.steps < 2 * LATEST_STEP:
                return False
        steady = watch.recent_step_ns[-1] < 2 * watch.typical_step_ns()
        return steady or watch.steps >= latest

    def _start(self, loader: Any) -> None:
        watch = self._watch
        if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
            return self._give_up("another profiler was running")
        if threading.current_thread().daemon:
            return self._give_up("training runs on a daemon thread, which may end without warning")
        watch.sampler.stop()
        self._resident_bytes = resident_bytes()
        self._profiler = Profiler(self._gpu())
        self._profiler.start()
        self._open = True
        self._thread = threading.get_ident()
        self._close_on_its_thread.install()
        self._queue_depth = loader.queue_depth if loader else 0
        short_epochs = loader and loader.workers and 0 < (loader.epoch_batches or 0) < 6
        short = short_epochs or 0 < self._step_limit < 16
        watch.journal.write("window", "open", unix_offset_ns())
        self._begin_part(TRACED, 1 if short else TRACED_STEPS)
        if not watch.tracer.start(LONGEST_DELAY_NS // 2 + 4 * watch.typical_step_ns()):
            watch.journal.note("Lines were not traced: a debugger or coverage tool is tracing.")
        return None

    def _begin_part(self, phase: int, steps: int) -> None:
        self._watch.phase = phase
        self._steps_left = steps
        self._watch.step_start_ns = self._part_start_ns = now_ns()

    def close(self, job_goes_on: bool = True) -> None:
        with self._lock:
            if not (self._open and self._profiler.can_stop_here()):
                return
            self._open = self.wanted_elsewhere = False
        watch = self._watch
        self._close_on_its_thread.remove()
        watch.tracer.stop()
        # Workers fill their queue meanwhile, which makes the next steps look too fast.
        watch.phase = RECOVERING
        self._steps_left = 1 + min(self._queue_depth, MOST_RECOVERY_STEPS)
        try:
            # A profiler that starts during CUPTI's teardown records no kernels.
            detaches = job_goes_on and not self._job_profiles
            self._profiler.stop(watch.journal.path(".trace.json"), detaches)
            if self._has_grown():
                give_back_free_memory()
            watch.journal.write("lines", watch.tracer.log)
            watch.journal.write("window", "closed", unix_offset_ns())
        except Exception as error:
            self._hooks.fail("window", error)
        finally:
            del watch.tracer.log[:]
            self._closed.set()

    def disown(self) -> None:
        """In a forked child, a running profiler is the parent's: only stop it from recording."""
        self._lock = threading.RLock()
        if self._profiler is not None:
            self.busy = False
            self._profiler.disown()
        if self._open:
            self._open = False
            self._watch.tracer.stop()
            self._close_on_its_thread.remove()
            torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
