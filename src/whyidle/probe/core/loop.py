"""Follows a training loop, from the updates that an adapter reports.

After a step's arithmetic the CPU's caches are cold, and the full hooks cost over 100 µs. So a
steady job is watched in detail twice a second, and the steps between take a fast path that only
reads the clock. An adapter leaves it on meeting anything unusual.
"""

import functools
import os
import sys
import threading
from typing import Any, Callable, Dict, List, Tuple

from ..adapters.hydra_config import configured_numbers
from . import patches, records
from .clock import now_ns
from .evaluation import Evaluation
from .fix import FixSet
from .heap import private_bytes
from .hooks import Hooks
from .inference import Inference
from .journal import Journal
from .online_trial import OnlineTrial
from .runtime import Runtime
from .stop import stop_job
from .thread_callback import AtThreadEnd
from .transparent import hide_frames
from .trial import Trial
from .watch import ANNOUNCED, INFERRED, MODEL_CALL, PARTIAL, WARM_UP_STEPS, Counts, Watch
from .window import Window

DETAILED_FIRST_CALLS = 64
DETAIL_EVERY_NS = 500000000
SETTINGS_READ_AT_CALLS = (1, 8)
SETTINGS_INTERVAL_RANGE_NS = (50000000, 10000000000)
STALL_MARGIN_NS = 5000000
LEAST_MEMORY_INTERVAL_NS = 250000000
STEPS_OF_NEW_SIZE = 4
LONGEST_STALL_NS = 2000000000  # By then there are samples enough.


class Loop:
    def __init__(self, journal: Journal, plan: Any, light: bool) -> None:
        watch = self.watch = Watch(journal, self._is_stalled)
        self.hooks = Hooks(watch)
        self.plan = plan
        self.step_limit = int(os.environ.get("WHYIDLE_STEPS") or 0)
        self.facts: Dict[str, Any] = {}  # Settings that the runtime does not know.
        self.calls: Any = None  # Of a graph runtime's compiled functions.
        self.on_stall: Callable[[], None] = lambda: None  # Runs on the sampler's thread.
        self.on_restart: List[Callable[[], None]] = []  # In a forked child.
        self.fixes = FixSet(self, plan.fixes if plan else {})
        self.window = Window(self, light)
        self.trial = Trial(self, plan.trial) if plan and plan.trial else None
        self.online_trial = OnlineTrial(self) if plan and plan.online else None
        self._at_thread_end = AtThreadEnd(self._write_what_is_known)
        self._reset()
        watch.collections.install(watch.here)
        # Python 3.12 warns of a fork that finds a second thread. The next step restarts it.
        patches.on_fork(
            lambda: watch.sampler.stop(), lambda: self.hooks.attempt("fork", self._restart)
        )

    def _reset(self) -> None:
        self.runtime = Runtime()
        self.evaluation = Evaluation(self.watch)
        self.inference = Inference(self)
        self.in_detail = True
        self.training_calls = 0  # One may make several steps. Those on the fast path come later.
        self.compiled = False  # In the call in progress.
        self.usual_call_ns = self.fast_until_ns = self.next_reading_ns = 0
        self.fast_iterator = 0  # An id: a reference would keep abandoned workers alive.
        # The end of each, and the running totals of input and collection time.
        self.fast_steps: List[Tuple[int, int, int]] = []
        self._pid = os.getpid()
        self._next_detail_ns = self._most_fast_steps = 0
        self._detailed_until = DETAILED_FIRST_CALLS
        self._reading_interval_ns = SETTINGS_INTERVAL_RANGE_NS[0]
        self._inferred = ANNOUNCED
        self._born_ns = self._next_memory_ns = now_ns()
        self._batch_sizes: List[float] = []  # The usual one, and then those of the latest steps.
        self.settings: Dict[str, Any] = {}
        self._facts_read: Dict[str, Any] = {}

    def calls_so_far(self) -> int:
        return self.training_calls + len(self.fast_steps)

    def end_fast_step(self) -> bool:
        """False if this one is due in detail, or the job is not on the fast path."""
        end_ns, steps, watch = now_ns(), self.fast_steps, self.watch
        if end_ns >= self.fast_until_ns or len(steps) >= self._most_fast_steps:
            return False
        gc = watch.collections
        steps.append((end_ns, watch.input_ns, gc.total_ns() if gc.unread else gc.read_ns))
        return True

    def around_fetch(self, bare: Any, hooked: Any, is_compiling: Callable[[], bool] = bool) -> Any:
        """Wraps an iterator's `__next__`. Each call that it saves costs 3 µs with cold caches."""
        watch, gc = self.watch, self.watch.collections

        @functools.wraps(bare)
        def fetch(iterator: Any) -> Any:
            if is_compiling():
                return bare(iterator)
            try:
                if id(iterator) != self.fast_iterator or watch.depth:
                    return hooked(iterator)
                watch.depth += 1
                gc_ns = gc.total_ns() if gc.unread else gc.read_ns
                start_ns = now_ns() - watch.in_spans_ns - gc_ns
                try:
                    return bare(iterator)
                finally:
                    gc_ns = gc.total_ns() if gc.unread else gc.read_ns
                    watch.input_ns += now_ns() - watch.in_spans_ns - gc_ns - start_ns
                    watch.depth -= 1
            except BaseException as error:
                hide_frames(error)
                raise

        return fetch

    def end_call(self, end_ns: int, inferred: int, steps: int = 1, began_ns: int = 0) -> None:
        """`inferred` says how it was told. Several steps need `began_ns`."""
        watch, hooks = self.watch, self.hooks
        self.leave_fast_path()
        if self._inferred and not inferred:
            watch.steps = self.training_calls = 0  # What was inferred was part of this first step.
        if not watch.steps:
            watch.introduce("trainer")
            if inferred != MODEL_CALL:
                self.inference.announce_training()
            self._expect_no_exit_handlers()
            if "hydra" in sys.modules:
                numbers = hooks.attempt("Hydra", configured_numbers)
                watch.journal.write(records.Configuration(numbers or {}))
        self._inferred, self.training_calls = inferred, self.training_calls + 1
        if not self.compiled and self.training_calls > 1:
            self.usual_call_ns = end_ns - watch.step_start_ns - watch.input_ns
        self._journal_steps(steps, began_ns or end_ns, end_ns)
        is_due = self.training_calls in SETTINGS_READ_AT_CALLS or end_ns >= self.next_reading_ns
        if is_due or self.facts != self._facts_read:
            hooks.attempt("settings", self._read_settings)
        hooks.attempt("device clock", self.runtime.after_step, end_ns)
        if end_ns >= self._next_memory_ns:
            hooks.attempt("memory", self._read_memory)
        self._follow_batch_size()
        stopping = 0 < self.step_limit <= watch.steps and self.inference.may_end_job()
        if stopping or self.training_calls == WARM_UP_STEPS:
            self.separate_steps()
        if not self.inference.is_in_doubt:
            self.fixes.after_step()
        if self.trial is not None:
            hooks.attempt("trial", self.trial.after_call, steps)
            stopping |= "trial" in hooks.failed
        if self.online_trial is not None:
            hooks.attempt("auto", self.online_trial.after_call)
            if "auto" in hooks.failed:
                self.online_trial = None
                self.fixes.switch_to({})
        if stopping:
            self.stop()
        hooks.attempt("window", self.window.advance)
        watch.keep_sampling()
        self.compiled = False
        if steps == 1:
            self._enter_fast_path()

    def _journal_steps(self, steps: int, began_ns: int, end_ns: int) -> None:
        watch = self.watch
        if steps == 1:
            return watch.end_step(end_ns, self._inferred)
        whole, phase = watch.fetched if watch.fetched.samples else watch.forwarded, watch.phase
        parts = (whole.samples, whole.tokens, whole.positions)
        # The first step also takes all that came before the call, and its wait for input.
        waited_ns = min(watch.input_ns, end_ns - began_ns)
        each_ns = 0 if self.compiled else (end_ns - began_ns - waited_ns) // steps
        for index in range(steps):
            watch.fetched = Counts(*((part + index) // steps for part in parts))
            watch.end_step(end_ns - (steps - 1 - index) * each_ns, self._inferred)
            watch.phase = PARTIAL if self.compiled else phase
        watch.phase = phase
        return None

    def _read_settings(self) -> None:
        self.next_reading_ns = now_ns() + self._reading_interval_ns
        self._reading_interval_ns = min(
            2 * self._reading_interval_ns, SETTINGS_INTERVAL_RANGE_NS[1]
        )
        self._facts_read = dict(self.facts)
        settings = {
            "graph_runtime": not self.runtime.is_eager,
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            **self.runtime.read_settings(),
            **self.facts,
        }
        if settings != self.settings:
            self.settings = settings
            self.watch.journal.write(records.Settings(now_ns(), settings))

    def _read_memory(self) -> None:
        at_ns = now_ns()
        self._next_memory_ns = at_ns + max(LEAST_MEMORY_INTERVAL_NS, (at_ns - self._born_ns) // 200)
        self.watch.journal.write(
            records.Memory(at_ns, private_bytes(), self.runtime.device_bytes())
        )

    def _follow_batch_size(self) -> None:
        step, sizes = self.watch.last_step, self._batch_sizes
        if step.counted and step.samples > 0:
            sizes.append(step.samples / max(step.backward_passes, 1))
            del sizes[1:-STEPS_OF_NEW_SIZE]
            if (
                len(sizes) > STEPS_OF_NEW_SIZE
                and sizes[0] not in sizes[1:]
                and len(set(sizes)) == 2
            ):
                is_new = not 0.8 < sizes[-1] / sizes[0] < 1.25
                del sizes[:-1]
                if is_new:
                    self.begin_phase("batch size")

    def begin_phase(self, what: str) -> None:
        """With the step in progress. A trial changes the job itself, and knows when."""
        if self.trial is None and self.calls_so_far() > 2 * WARM_UP_STEPS:
            self.leave_fast_path()
            self.watch.journal.write(records.Change(self.watch.step_start_ns, what))
            if self.window.was_opened:
                self.window.abandon()
            self.window.begin_anew()
            self.runtime.describe_anew()
            self.settings, self.next_reading_ns, self._batch_sizes = {}, 0, []
            self._detailed_until = self.training_calls + DETAILED_FIRST_CALLS // 2

    def begin_diagnosis(self) -> None:
        """From here on the journal describes a job that fixes have changed."""
        self.watch.journal.write(records.NewDiagnosis(now_ns()))
        self.window.begin_anew()
        self.runtime.describe_anew()
        self.settings, self.next_reading_ns = {}, 0

    def _enter_fast_path(self) -> None:
        watch = self.watch
        most = (self.step_limit or sys.maxsize) - watch.steps - 1
        most = self.trial.calls_to_leave_alone() if self.trial else most
        most = min(most, self.online_trial.calls_to_leave_alone()) if self.online_trial else most
        if self.training_calls < self._detailed_until or most < 1 or self.window.is_open:
            return
        if watch.last_step.counted:
            self._next_detail_ns = watch.step_start_ns + DETAIL_EVERY_NS
        has_room = watch.step_start_ns + 2 * watch.typical_step_ns() < self._next_detail_ns
        if has_room and self.runtime.enter_fast_path():
            self.in_detail, self.fast_until_ns = False, self._next_detail_ns
            self._most_fast_steps = most

    def leave_fast_path(self) -> None:
        if not self.in_detail:
            self.in_detail, self.fast_until_ns, self.fast_iterator = True, 0, 0
            self.training_calls += len(self.fast_steps)
            self.watch.end_uncounted_steps(self.fast_steps, self._inferred)
            del self.fast_steps[:]
            self.runtime.leave_fast_path()

    def drain(self) -> None:
        """Call this between steps. The latest one then owns all of the device's work."""
        self.runtime.drain()
        self.extend_last_step(now_ns())

    def separate_steps(self) -> None:
        """Where the steps so far and those to come are judged apart."""
        if not self.runtime.has_device_clock:
            self.drain()

    def extend_last_step(self, until_ns: int) -> int:
        """The device may work on long after the host has ended a step."""
        watch = self.watch
        if watch.steps and until_ns > watch.step_start_ns:
            watch.journal.write(records.Drained(until_ns))
            watch.step_start_ns = until_ns
        return until_ns

    def _is_stalled(self) -> bool:
        watch, latest = self.watch, self.fast_steps[-1:]
        late_ns = now_ns() - (latest[0][0] if latest else watch.step_start_ns)
        stalled = STALL_MARGIN_NS < late_ns - 3 * watch.typical_step_ns() < LONGEST_STALL_NS
        if stalled and not self.in_detail:
            self.on_stall()
        return stalled

    def _expect_no_exit_handlers(self) -> None:
        """Ray kills a worker once its training thread ends, and multiprocessing skips atexit."""
        if threading.current_thread() is not threading.main_thread():
            self._at_thread_end.install()
        multiprocessing = sys.modules.get("multiprocessing.util")
        if multiprocessing is not None:
            multiprocessing.Finalize(None, self._write_what_is_known, exitpriority=0)

    def _write_what_is_known(self) -> None:
        if self.watch.active and self.watch.is_training_thread():
            self.hooks.attempt("exit", self.leave_fast_path)
            if self.trial is not None:
                self.hooks.attempt("trial", self.trial.end)

    def _finish_steps(self) -> None:
        self.leave_fast_path()
        self.hooks.attempt("device clock", self.runtime.finish_steps)
        if not self.evaluation.open:
            self.extend_last_step(self.runtime.busy_until_ns)
        # An interpreter that exits with a profiler running may die of a segmentation fault.
        self.window.close(job_goes_on=False)

    def stop(self) -> None:
        """Ends the job here."""
        self._finish_steps()
        stop_job(self.watch.journal, self.watch.steps)

    def finish(self) -> None:
        watch = self.watch
        if os.getpid() != self._pid:
            return
        watch.sampler.stop()
        self._finish_steps()
        if watch.active and self.runtime.has_unannounced_update():
            watch.introduce("trainer")
            watch.phase = PARTIAL
            watch.end_step(now_ns(), INFERRED)
        watch.active = False
        if self.trial is not None:
            self.hooks.attempt("trial", self.trial.end)
        watch.journal.close()

    def _restart(self) -> None:
        self.window.disown()
        self.watch.restart(Journal(self.watch.journal.folder))
        self._reset()
        for action in self.on_restart:
            action()
