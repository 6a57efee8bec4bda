"""Builds the probe's parts for one training loop, and runs them between steps.

Every step is counted and timed. Counting its samples, and all that follows a step here, costs far
more with cold caches, so a steady job gets that detail only twice a second.
"""

import os
import sys
import threading
from typing import Callable, List, Optional

from ..adapters.hydra_config import configured_numbers
from ..plan import Plan
from . import patches, records
from .clock import now_ns
from .evaluation import Evaluation
from .fingerprints import Fingerprints
from .fix import FixSet
from .inference import Inference
from .phases import Phases
from .readings import Readings
from .sampling import Sampling
from .steps import MODEL_CALL, WARM_UP_STEPS
from .stop import stop_job
from .thread_callback import AtThreadEnd
from .training_log import TrainingLog
from .trial import Trial
from .watch import Watch
from .window import Window

DETAIL_EVERY_NS = 500000000


class Loop:
    """Only an adapter's `install` sees all of this. It hands each of its parts what that uses."""

    def __init__(self, folder: str, plan: Plan, light: bool) -> None:
        watch = self.watch = Watch(folder)
        self.plan = plan
        self.readings = Readings(watch)
        self.sampling = Sampling(watch)
        self.window = Window(watch, self.readings, self.sampling, light)
        self.phases = Phases(watch, self.readings, self.window)
        self.evaluation = Evaluation(watch.spans)
        self.inference = Inference(watch, self.readings, self.window, self.phases)
        self.log = TrainingLog(Fingerprints(watch.spans))
        self.fixes = FixSet(watch, plan)
        self.trial: Optional[Trial] = None
        if plan.trial is not None:
            self.trial = Trial(watch, plan, self.fixes, self.log, self.window, self.phases)
            self.inference.counts_calls_in_doubt = False
            self.phases.are_marked = not plan.is_sandboxed
        self.on_reset: List[Callable[[], None]] = []  # For a forked child.
        self._at_thread_end = AtThreadEnd(self._write_what_is_known)
        self._pid, self._next_detail_ns = os.getpid(), 0
        watch.steps.on_due = self._between_steps
        watch.spans.collections.install(watch.stacks.here)
        # Python 3.12 warns of a fork that finds a second thread. A later step restarts it.
        patches.on_fork(self.sampling.stop, lambda: watch.hooks.attempt("fork", self._reset))

    def _between_steps(self, step: records.Step, steps_in_call: int) -> None:
        watch, steps = self.watch, self.watch.steps
        watch.hooks.set_detail(True)  # A fix that is switched now must wrap every hook.
        if steps.calls == 1:
            self._begin_training(step)
        watch.journal.flush()
        self.readings.after_step(step.end_ns)
        self.phases.follow_batch_size(step)
        is_last = 0 < steps.limit <= steps.count and self.inference.may_end_job()
        if is_last or steps.calls == WARM_UP_STEPS:
            watch.separate_steps()
        if not self.inference.is_in_doubt:
            self.fixes.after_step()
        if not self._follow_trial(step, steps_in_call) or is_last:
            self._finish_steps()
            stop_job(watch.journal, steps.count)
        watch.hooks.attempt("window", self.window.advance, not self.inference.awaits_training)
        self.sampling.resume()
        self._schedule_detail(step, is_needed=steps_in_call > 1)
        if self.log.prints.is_kept:
            watch.spans.spent["probe_ns"] += now_ns() - steps.start_ns

    def _begin_training(self, step: records.Step) -> None:
        watch = self.watch
        watch.process.introduce("trainer")
        watch.spans.records_collections = True
        if step.inferred != MODEL_CALL:
            self.inference.announce_training()
        # Ray kills a worker once its training thread ends, and multiprocessing skips atexit.
        if threading.current_thread() is not threading.main_thread():
            self._at_thread_end.install()
        multiprocessing = sys.modules.get("multiprocessing.util")
        if multiprocessing is not None:
            multiprocessing.Finalize(None, self._write_what_is_known, exitpriority=0)
        if "hydra" in sys.modules:
            numbers = watch.hooks.attempt("Hydra", configured_numbers)
            watch.journal.write(records.Configuration(numbers or {}))

    def _follow_trial(self, step: records.Step, steps_in_call: int) -> bool:
        """Return whether the job is to go on. The user's real run always is."""
        trial = self.trial
        if trial is None:
            return True
        if self.watch.hooks.attempt("trial", trial.after_call, step, steps_in_call):
            self.sampling.is_wanted = trial.wants_stacks
            return True
        self.trial = None
        self.fixes.switch_to({})
        return not self.plan.is_sandboxed

    def _schedule_detail(self, step: records.Step, is_needed: bool) -> None:
        watch, steps, trial = self.watch, self.watch.steps, self.trial
        if step.counted:
            self._next_detail_ns = steps.start_ns + DETAIL_EVERY_NS
        in_detail = (
            is_needed
            or self.phases.is_young
            or self.window.is_open
            or self.inference.generates  # A token is told from a new text by the call before it.
            or (trial is not None and trial.counts_steps)
            or steps.start_ns + 2 * steps.typical_ns() >= self._next_detail_ns
        )
        last_call = steps.calls + steps.limit - steps.count if steps.limit else sys.maxsize
        due_call = 0 if in_detail else min(last_call, trial.due_call if trial else last_call)
        steps.schedule(self._next_detail_ns, due_call, is_counted=in_detail)
        watch.hooks.set_detail(in_detail)
        if in_detail and step.backward_passes <= 0:  # Otherwise the latest pass has seen to that.
            watch.runtime.look_for_batch()

    def _write_what_is_known(self) -> None:
        watch = self.watch
        if watch.hooks.is_active and watch.spans.is_training_thread():
            watch.journal.flush()
            if self.trial is not None:
                watch.hooks.attempt("trial", self.trial.end)

    def _finish_steps(self) -> None:
        watch = self.watch
        watch.hooks.attempt("device clock", watch.runtime.finish_steps)
        if not self.evaluation.is_open:
            watch.steps.extend_last(watch.runtime.busy_until_ns)
        # An interpreter that exits with a profiler running may die of a segmentation fault.
        self.window.close(job_goes_on=False)

    def finish(self) -> None:
        """Write all that is left, as the job exits."""
        watch = self.watch
        if os.getpid() != self._pid:
            return
        self.sampling.stop()
        self._finish_steps()
        if watch.hooks.is_active and watch.runtime.has_unannounced_update():
            watch.process.introduce("trainer")
            watch.steps.end_unannounced()
        watch.hooks.is_active = False
        if self.trial is not None:
            watch.hooks.attempt("trial", self.trial.end)
        watch.journal.close()

    def _reset(self) -> None:
        self.window.disown()
        for part in (self.evaluation, self.inference, self.watch):
            part.reset()
        for later_part in (self.readings, self.sampling, self.phases):
            later_part.reset()
        self._pid = os.getpid()
        for action in self.on_reset:
            action()
