"""Joins the hooks into one picture of a training loop."""

import os
from typing import Optional

from ..clock import now_ns
from ..hooks import Hooks
from ..journal import Journal
from ..stop import stop_job
from ..watch import PARTIAL, WARM_UP_STEPS, Watch
from .evaluation import Evaluation
from .forwards import Forwards
from .loaders import Loaders
from .settings import Settings
from .updates import Updates
from .window import Window


class Loop:
    def __init__(self, watch: Watch, hooks: Hooks) -> None:
        self.watch = watch
        self.hooks = hooks
        self.pid = os.getpid()
        self.step_limit = int(os.environ.get("WHYIDLE_STEPS") or 0)
        self.settings = Settings(watch, hooks)
        self.window = Window(watch, hooks, self.step_limit, self.settings.uses_gpu)
        self.evaluation = Evaluation(watch)
        self.loaders = Loaders(watch, hooks, self.evaluation, self.window.close)
        self.forwards = Forwards(watch, hooks, self.evaluation, self.loaders)
        self.updates = Updates(
            watch, hooks, self.before_backward, self.after_backward, self.after_update
        )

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
        self.forwards.arm()

    def after_update(self, end_ns: Optional[int], inferred: bool) -> None:
        """`end_ns` is None for a second optimizer, whose update belongs to the same step."""
        watch = self.watch
        if end_ns is None:
            self.forwards.skip_next_batch = True
            return
        if not watch.backward_passes:
            self.forwards.settle()
            self.loaders.settle()
            self.forwards.arm()
        if not watch.steps:
            watch.introduce("trainer")
        watch.end_step(end_ns, inferred)
        self.forwards.skip_next_batch = False
        if end_ns >= self.settings.next_reading_ns:
            self.hooks.attempt("settings", self.settings.read, self.updates.weight())
        if watch.steps == self.step_limit:
            self.hooks.attempt("window", self.window.close)
            stop_job(watch.journal)
        # Inside a backward pass the profiler's state belongs to the autograd engine.
        if self.window.busy and not self.updates.in_backward:
            self.hooks.attempt("window", self.window.advance, self.loaders)
        watch.keep_sampling()

    def finish(self) -> None:
        if os.getpid() != self.pid:
            return
        # An interpreter that exits with the profiler running dies of a segmentation fault.
        self.window.close()
        self.watch.sampler.stop()
        if self.watch.active and self.updates.has_uncounted_update():
            self.watch.introduce("trainer")
            self.watch.phase = PARTIAL
            self.watch.end_step(now_ns(), inferred=True)
        self.watch.active = False
        self.forwards.disarm()
        self.watch.journal.close()

    def restart_in_child(self) -> None:
        self.pid = os.getpid()
        self.window.disown()
        self.watch.journal.close()
        self.watch.restart(Journal(self.watch.journal.folder))
        for part in (self.updates, self.loaders, self.forwards, self.evaluation, self.settings):
            part.reset()
