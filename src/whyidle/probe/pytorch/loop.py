"""Joins the hooks into one picture of a training loop."""

import os
import sys
import threading
from typing import Any, Optional

from ..clock import now_ns
from ..hooks import Hooks
from ..journal import Journal
from ..plan import Plan
from ..stop import stop_job
from ..thread_callback import AtThreadEnd
from ..watch import PARTIAL, WARM_UP_STEPS, Watch
from .cruise import NOBODY, Cruise
from .device_clock import DeviceClock
from .evaluation import Evaluation
from .forwards import Forwards
from .graph_steps import GraphSteps
from .loaders import Loaders
from .settings import Settings
from .updates import Updates
from .window import Window

STALL_MARGIN_NS = 5000000
LONGEST_STALL_NS = 2000000000  # By then there are samples enough.


class Loop:
    def __init__(self, watch: Watch, hooks: Hooks, light: bool) -> None:
        self.watch = watch
        self.hooks = hooks
        self.pid = os.getpid()
        self.step_limit = int(os.environ.get("WHYIDLE_STEPS") or 0)
        self.settings = Settings(watch, hooks)
        self.facts = self.settings.given
        self.window = Window(watch, hooks, self.step_limit, self.settings.gpu)
        self.window.busy = not light
        self.device_clock = DeviceClock(watch)
        self.evaluation = Evaluation(watch)
        self.cruise = Cruise(watch, self.after_landing)
        self.loaders = Loaders(watch, hooks, self.cruise, self.evaluation, self.window.close)
        self.forwards = Forwards(watch, hooks, self.cruise, self.evaluation, self.loaders)
        self.updates = Updates(
            watch, hooks, self.cruise, self.before_backward, self.after_backward, self.after_update
        )
        self.graph_steps = GraphSteps(watch, hooks, self.cruise.land, self.after_replay)
        watch.check_for_stall = self.check_for_stall
        self._at_thread_end = AtThreadEnd(self._write_what_is_known)
        self.fixes: Any = None
        self.trial: Any = None

    def follow(self, plan: Plan) -> None:
        from .fixes import Fixes
        from .trial import Trial

        self.fixes = Fixes(self, plan)
        self.fixes.install()
        if plan.trial is not None:
            trial = self.trial = Trial(self, plan.trial)
            trial.install()
            self.watch.samples_stacks = trial.diagnoses
            self.updates.on_loss = lambda loss: trial.losses.keep(self.watch.steps, loss)

    def before_backward(self) -> None:
        self.forwards.settle()
        self.loaders.settle()
        self.settings.check_backward()
        self.watch.backward_passes += 1
        if self.watch.steps < WARM_UP_STEPS and self.watch.backward_passes < 8:
            self.watch.journal.write("backward", self.watch.here())

    def after_backward(self) -> None:
        if self.window.wanted_elsewhere:
            self.window.close()
        if not self.cruise.on:
            self.forwards.arm()

    def after_replay(self) -> None:
        self.cruise.land()
        self.updates.sole_optimizer = NOBODY  # A cruise would not see the replays.
        self.watch.backward_passes += 1
        self.loaders.settle()
        self.after_update(now_ns(), False)

    def after_update(self, end_ns: Optional[int], inferred: bool) -> None:
        """`end_ns` is None for a second optimizer, whose update belongs to the same step."""
        watch = self.watch
        if self.graph_steps.capturing:
            self.graph_steps.note_update()
            return
        if end_ns is None:
            self.forwards.skip_next_batch = True
            return
        if not watch.backward_passes:
            self.forwards.settle()
            self.loaders.settle()
            self.forwards.arm()
        if not watch.steps:
            watch.introduce("trainer")
            self._expect_no_exit_handlers()
        watch.end_step(end_ns, inferred)
        self.forwards.skip_next_batch = False
        if end_ns >= self.settings.next_reading_ns:
            self.hooks.attempt("settings", self.settings.read, self.updates.weight())
        gpu = self.settings.gpu()
        if gpu is not None:
            self.hooks.attempt("device clock", self.device_clock.mark, end_ns, gpu)
        if self.fixes is not None:
            self.fixes.after_step()
            if self.trial is not None:
                self.hooks.attempt("trial", self.trial.after_step)
        if watch.steps == self.step_limit:
            self.settle_device()
            stop_job(watch.journal)
        # Inside a backward pass the profiler's state belongs to the autograd engine.
        if self.window.busy and not self.updates.in_backward:
            self.hooks.attempt("window", self.window.advance, self.loaders)
        watch.keep_sampling()
        if self.trial is None:  # A trial needs every step's loss and count.
            self.cruise_if_possible()

    def cruise_if_possible(self) -> None:
        watch, optimizer, loader = self.watch, self.updates.sole_optimizer, self.loaders.training
        if not self.updates.can_cruise() or self.window.busy or self.forwards.evaluates_unannounced:
            return
        most_steps = self.step_limit - watch.steps - 1 if self.step_limit else sys.maxsize
        if self.cruise.begin(optimizer, loader.iterator if loader else NOBODY, most_steps):
            self.forwards.disarm()
            self.updates.watch_backward(False)

    def after_landing(self) -> None:
        self.updates.watch_backward(True)
        self.forwards.arm()

    def check_for_stall(self) -> bool:
        """Runs on the sampler's thread."""
        late_ns = now_ns() - self.cruise.last_step_end_ns() - 3 * self.watch.typical_step_ns()
        stalled = self.watch.steps > 0 and STALL_MARGIN_NS < late_ns < LONGEST_STALL_NS
        if stalled and self.cruise.on:
            self.forwards.arm()  # Perhaps an evaluation that never called eval().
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
            self.hooks.attempt("exit", self.cruise.land)
            if self.trial is not None:
                self.hooks.attempt("trial", self.trial.end, False)

    def settle_device(self) -> None:
        """Call this when the job is about to end."""
        self.window.close(job_goes_on=False)
        self.hooks.attempt("device clock", self.device_clock.finish)

    def finish(self) -> None:
        if os.getpid() != self.pid:
            return
        # An interpreter that exits with the profiler running dies of a segmentation fault.
        self.settle_device()
        self.cruise.land()
        self.watch.sampler.stop()
        if self.watch.active and self.updates.has_uncounted_update():
            self.watch.introduce("trainer")
            self.watch.phase = PARTIAL
            self.watch.end_step(now_ns(), inferred=True)
        if self.trial is not None and self.watch.steps:
            self.hooks.attempt("trial", self.trial.end, False)
        self.watch.active = False
        self.forwards.disarm()
        self.watch.journal.close()

    def restart_in_child(self) -> None:
        self.pid = os.getpid()
        self.window.disown()
        self.watch.restart(Journal(self.watch.journal.folder))
        self.updates.watch_backward(True)
        for part in (
            self.cruise,
            self.updates,
            self.loaders,
            self.forwards,
            self.evaluation,
            self.device_clock,
            self.settings,
        ):
            part.reset()
