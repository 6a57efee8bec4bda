"""Counts the steps that Keras, a session or a compiled function announces."""

import os
import sys
from typing import Any, Callable, Dict, List, Optional, Tuple

from ..clock import now_ns
from ..fix import FixSet
from ..hooks import Hooks
from ..journal import Journal
from ..plan import Plan
from ..stop import stop_job
from ..watch import PARTIAL, WARM_UP_STEPS, Counts, Watch
from .calls import Calls
from .runtime import Runtime
from .trial import Trial
from .window import Window

DETAILED_FIRST_CALLS = 64
DETAIL_EVERY_NS = 500000000
SETTINGS_READ_AT_CALLS = (1, 8)
STALL_MARGIN_NS = 5000000
LONGEST_STALL_NS = 2000000000


class Loop:
    """A call that trains may make several steps.

    Once the job is steady, most calls only leave their time, as in the PyTorch probe's cruise.
    """

    def __init__(self, watch: Watch, hooks: Hooks, plan: Optional[Plan], light: bool) -> None:
        self.watch = watch
        self.hooks = hooks
        self.runtimes: Dict[str, Runtime] = {}
        self.on_tensorflow: List[Callable[[], None]] = []
        self.facts: Dict[str, Any] = {}  # Settings that the runtime does not know.
        self.step_limit = int(os.environ.get("WHYIDLE_STEPS") or 0)
        self.fixes = FixSet(self, plan) if plan else None
        self.trial = Trial(self, plan.trial) if plan and plan.trial else None
        self.window = Window(self, light)
        self.calls = Calls(self)
        self._reset()
        watch.samples_stacks = self.trial is None or self.trial.diagnoses
        watch.samples_helpers = True
        watch.check_for_stall = self._is_stalled
        watch.is_device_at_work = lambda: bool(self.calls.inside) or self.runtime.is_busy()

    def _reset(self) -> None:
        self.runtime = Runtime()
        self.counting = True  # Whether the step in progress is watched in detail.
        self.training_calls = 0
        self.compiled = False  # In the step in progress.
        self._pid = os.getpid()
        self._cruised: List[Tuple[int, int, int]] = []
        self._cruise_until_ns = self._next_detail_ns = self._most_cruised = self._usual_ns = 0
        self._inferred = False
        self._settings: Dict[str, Any] = {}

    def calls_so_far(self) -> int:
        return self.training_calls + len(self._cruised)

    def last_step_end_ns(self) -> int:
        last = self._cruised[-1:]
        return last[0][0] if last else self.watch.step_start_ns

    def end_call(
        self, runtime: Runtime, steps: int = 1, inferred: bool = False, began_ns: int = 0
    ) -> None:
        """With several steps, `began_ns` is when the call began."""
        end_ns, watch = now_ns(), self.watch
        if (
            end_ns < self._cruise_until_ns
            and len(self._cruised) < self._most_cruised
            and steps == 1
        ):
            self._cruised.append((end_ns, watch.input_ns, watch.gc_total_ns))
            return
        self.land()
        if not watch.is_training_thread():
            watch.adopt_thread()
        if self._inferred and not inferred:
            watch.steps = self.training_calls = 0  # What was inferred was part of this first step.
        self.runtime, self._inferred = runtime, inferred
        self.training_calls += 1
        stopping = 0 < self.step_limit <= watch.steps + steps
        # Steps are timed in stretches, and a stretch must own all the device's work in it.
        if self.training_calls == WARM_UP_STEPS or stopping or self.window.turns_now():
            runtime.drain()
            end_ns = now_ns()
        watch.introduce("trainer")
        if not self.compiled and self.training_calls > 1:
            self._usual_ns = end_ns - watch.step_start_ns - watch.input_ns
        self._journal_steps(steps, began_ns or end_ns, end_ns)
        self._after_steps(stopping)
        self.compiled = False
        if steps == 1:
            self._cruise_if_possible()

    def _journal_steps(self, steps: int, began_ns: int, end_ns: int) -> None:
        watch = self.watch
        if steps == 1:
            return watch.end_step(end_ns, self._inferred)
        whole, phase = watch.fetched if watch.fetched.samples else watch.forwarded, watch.phase
        parts = [getattr(whole, name) for name in ("samples", "tokens", "positions")]
        # The first step also takes all that came before the call, and its wait for input.
        waited_ns = min(watch.input_ns, end_ns - began_ns)
        each_ns = 0 if self.compiled else (end_ns - began_ns - waited_ns) // steps
        for index in range(steps):
            watch.fetched = Counts(*((part + index) // steps for part in parts))
            watch.end_step(end_ns - (steps - 1 - index) * each_ns, self._inferred)
            watch.phase = PARTIAL if self.compiled else phase
        watch.phase = phase
        return None

    def _after_steps(self, stopping: bool) -> None:
        watch, hooks = self.watch, self.hooks
        if self.training_calls in SETTINGS_READ_AT_CALLS or not watch.last_step_was_counted:
            hooks.attempt("settings", self._read_settings)
        if self.fixes is not None:
            self.fixes.after_step()
        if self.trial is not None:
            hooks.attempt("trial", self.trial.after_call)
        if stopping:
            hooks.attempt("window", self.window.close)
            stop_job(watch.journal)
        hooks.attempt("window", self.window.advance)
        if self.training_calls >= WARM_UP_STEPS:
            watch.keep_sampling()

    def _read_settings(self) -> None:
        settings = dict(self.runtime.settings(), graph_runtime=True)
        settings.update(self.facts)
        if settings != self._settings:
            self._settings = settings
            self.watch.journal.write("settings", now_ns(), settings)

    def _cruise_if_possible(self) -> None:
        watch = self.watch
        if self.training_calls < DETAILED_FIRST_CALLS or self.trial or self.window.is_open:
            return
        if watch.last_step_was_counted:
            self._next_detail_ns = watch.step_start_ns + DETAIL_EVERY_NS
        if watch.step_start_ns + 2 * watch.typical_step_ns() < self._next_detail_ns:
            self.counting, self._cruise_until_ns = False, self._next_detail_ns
            self._most_cruised = (
                self.step_limit - watch.steps - 1 if self.step_limit else sys.maxsize
            )

    def land(self) -> None:
        if not self.counting:
            self.counting, self._cruise_until_ns = True, 0
            self.training_calls += len(self._cruised)
            self.watch.end_uncounted_steps(self._cruised)
            del self._cruised[:]

    def claim_compile(self, runtime: Runtime, start_ns: int, claimed_ns: int, stack: int) -> None:
        """All of a call that compiled is lost, but for what it takes when it does not."""
        watch, end_ns = self.watch, now_ns()
        self.land()
        self.compiled = True
        start_ns = max(start_ns, self.give_backlog_to_last_step(runtime))
        took_ns = end_ns - start_ns - (watch.claimed_ns - claimed_ns)
        watch.claim(
            "compile", start_ns, end_ns, max(took_ns - self._usual_ns, took_ns // 2, 1), stack
        )

    def give_backlog_to_last_step(self, runtime: Runtime) -> int:
        """The device may have worked on long after the host ended that step."""
        watch, until_ns = self.watch, runtime.busy_until_ns
        if watch.steps and until_ns > watch.step_start_ns:
            watch.journal.write("drained", until_ns)
            watch.step_start_ns = until_ns
        return until_ns

    def _is_stalled(self) -> bool:
        late_ns = now_ns() - self.last_step_end_ns() - 3 * self.watch.typical_step_ns()
        return STALL_MARGIN_NS < late_ns < LONGEST_STALL_NS

    def finish(self) -> None:
        watch = self.watch
        if os.getpid() != self._pid:
            return
        watch.active = False
        self.land()
        if self.runtime.is_busy():
            self.runtime.drain()
        if not self.calls.evaluating:
            self.give_backlog_to_last_step(self.runtime)
        self.hooks.attempt("window", self.window.close)
        watch.sampler.stop()
        if self.trial is not None and watch.steps:
            self.hooks.attempt("trial", self.trial.end, False)
        watch.journal.close()

    def restart_in_child(self) -> None:
        self.window.disown()
        self.watch.restart(Journal(self.watch.journal.folder))
        self.calls.inside = 0
        self._reset()
