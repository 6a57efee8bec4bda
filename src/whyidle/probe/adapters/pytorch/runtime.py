"""Joins PyTorch's hooks into the events of a training loop, and answers the core's questions."""

import threading
from typing import Any, Dict, Optional

import torch

from ...core.clock import now_ns
from ...core.loop import Loop
from ...core.runtime import Runtime, WorkerEpoch
from ...core.steps import ANNOUNCED, WARM_UP_STEPS
from . import compiler
from .device_clock import DeviceClock, record_event
from .engine import EngineState
from .forwards import Forwards
from .graph_steps import GraphSteps
from .inference import ModelCalls
from .loaders import Loaders
from .module_hook import ModuleHook
from .module_log import ModuleLog
from .profiler import Profiler, config_for_all_threads, hangs_with_graphs
from .rollouts import Rollouts
from .settings import Settings, memory_statistics
from .top_level import TopLevelCalls
from .updates import UpdateListener, Updates

MOST_PASSES_NOTED = 8


class PyTorch(Runtime, UpdateListener):
    has_device_clock = is_eager = True

    def __init__(self, loop: Loop) -> None:
        watch, inference, window = loop.watch, loop.inference, loop.window
        self._watch, self._inference, self._window = watch, inference, window
        engine = self.engine = EngineState()
        hook = self.module_hook = ModuleHook(watch.hooks)
        loaders = self.loaders = Loaders(watch, loop.evaluation, window, loop.sampling)
        self.settings = Settings(watch, loop.readings)
        self.profiler = Profiler(watch.hooks, window)
        self.updates = Updates(watch, loop.phases, engine, self)
        self._top_level = TopLevelCalls(watch, hook)
        self._rollouts = Rollouts(watch, loop.sampling, engine, hook, self._top_level, loaders)
        self.model_calls = ModelCalls(watch, inference, loop.log, engine, loaders, self._rollouts)
        self.forwards = Forwards(
            watch, inference, loop.evaluation, engine, hook, loaders, self._rollouts
        )
        self.forwards.on_model = self.settings.note_model
        self._facts = loop.readings.facts
        self._module_log = ModuleLog(watch, engine, hook)
        self._graph_steps = GraphSteps(watch, window, engine, self._after_replay)
        self._device_clock = DeviceClock(watch.journal)

    def install(self) -> None:
        for label, install in (
            ("module", self.module_hook.install),
            ("update", self.updates.install),
            ("loader", self.loaders.install),
            ("forward", self.forwards.install),
            ("window", self.profiler.install),
            ("settings", self.settings.install),
            ("graphs", self._graph_steps.install),
        ):
            self._watch.hooks.attempt(label, install)
        self._top_level.listen(self.model_calls)

    def watch_compiler(self, _dynamo: Any) -> None:
        def before_compile() -> None:
            self.module_hook.suspend()
            self.updates.watch_again()

        watch = self._watch
        watch.hooks.attempt(
            "compile", compiler.install, watch, self.module_hook, self._facts, before_compile
        )

    def reset(self) -> None:
        for reset in (
            self.engine.reset,
            self.updates.reset,
            self.loaders.reset,
            self.profiler.reset,
            self.settings.reset,
            self.forwards.reset,
            self.model_calls.reset,
            self._rollouts.reset,
            self._module_log.reset,
            self._device_clock.reset,
        ):
            reset()
        self._top_level.listen(self.model_calls)

    def weight(self) -> Any:
        """Return one tensor of the model that makes the steps, if any is known."""
        weight = self.model_calls.weight() if self._inference.is_on else self.updates.weight()
        return weight if torch.is_tensor(weight) else None

    # The events of a step.

    def after_new_optimizer(self) -> None:
        self._inference.note_optimizer()

    def begin_training(self) -> None:
        if self._inference.is_possible:
            self._top_level.stop()
            if self._inference.end():
                self.loaders.forget_inference()
                self._rollouts.check_next_batches()

    def before_backward(self) -> None:
        self.begin_training()
        self.forwards.settle()
        self.loaders.settle()
        steps = self._watch.steps
        steps.backward_passes += 1
        self.settings.check_backward()
        if steps.count < WARM_UP_STEPS and steps.backward_passes < MOST_PASSES_NOTED:
            self._watch.note_training_call(takes_batch=False)

    def after_backward(self) -> None:
        if self._window.wanted_elsewhere:
            self._window.close()
        self.look_for_batch()

    def _after_replay(self) -> None:
        self.begin_training()
        self._watch.steps.backward_passes += 1
        self.loaders.settle()
        self.after_update(now_ns(), ANNOUNCED)

    def after_update(self, end_ns: Optional[int], inferred: int) -> None:
        hooks, steps = self._watch.hooks, self._watch.steps
        if self.engine.is_capturing:
            self._graph_steps.note_update()
            return
        # After a second optimizer's own backward pass, the step's batch has been counted already.
        self.forwards.skips_next_batch = end_ns is None and steps.backward_passes > 0
        if end_ns is None:
            return
        if self._rollouts.site is not None or self._rollouts.watches_layers:
            hooks.attempt("rollouts", self._rollouts.after_update)
        if not steps.backward_passes and (self.forwards.is_looking or self.loaders.pending):
            self.forwards.settle()
            self.loaders.settle()
        steps.end_call(end_ns, inferred)

    # What the core asks.

    def look_for_batch(self) -> None:
        self.forwards.look(counts=True)

    def look_for_evaluation(self) -> None:
        self.forwards.look_for_evaluation()

    def trace_modules(self, is_on: bool) -> None:
        self._module_log.start() if is_on else self._module_log.stop()

    def read_settings(self) -> Dict[str, Any]:
        return {
            **self.settings.read(self.weight()),
            **self.updates.optimizer_facts(),
            "compiled": self.module_hook.is_suspended,
        }

    def after_step(self, end_ns: int) -> None:
        self.updates.after_step()
        if self.settings.gpu is not None:
            self._device_clock.mark(end_ns, self.settings.gpu)

    def drain(self) -> None:
        if self.settings.gpu is not None:
            torch.cuda.synchronize(self.settings.gpu)

    def finish_steps(self) -> None:
        self._device_clock.finish()

    def has_unannounced_update(self) -> bool:
        return self.updates.has_uncounted_update()

    def worker_epoch(self) -> Optional[WorkerEpoch]:
        known = self.loaders.training
        if known is None or not known.workers:
            return None
        return WorkerEpoch(known.epoch_batches, known.position, known.persistent, known.queue_depth)

    def profiler_obstacle(self) -> Optional[str]:
        if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
            return "another profiler was running"
        if threading.current_thread().daemon and not config_for_all_threads():
            return "training runs on a daemon thread, which may end without warning"
        if self.engine.has_captured and hangs_with_graphs():
            return "under CUDA 11, profiling a job that uses CUDA graphs can hang it"
        return None

    def can_switch_profiler(self) -> bool:
        # In a backward pass its state is the autograd engine's, and a capture allows no sync.
        return not (self.engine.in_backward or self.engine.is_capturing)

    def can_stop_profiler_here(self) -> bool:
        return self.profiler.can_stop_here()

    def start_profiler(self, folder: str) -> None:
        self.profiler.start(self.settings.gpu)

    def stop_profiler(self, folder: str, keeps_running: bool) -> None:
        self.profiler.stop(folder, keeps_running)

    def describe_anew(self) -> None:
        self.loaders.describe_anew()

    def mark_time(self) -> Any:
        # A GPU is not drained here: the host must keep the lead that it has in a real run.
        gpu = self.settings.gpu
        return now_ns() if gpu is None else record_event(gpu)

    def time_since_ns(self, mark: Any) -> int:
        if isinstance(mark, int) or self.settings.gpu is None:
            return super().time_since_ns(mark)
        end = record_event(self.settings.gpu)
        self.drain()
        return int(mark.elapsed_time(end) * 1e6)

    def _memory_statistics(self) -> Dict[str, int]:
        return {} if self.settings.gpu is None else memory_statistics(self.settings.gpu)

    def device_bytes(self) -> int:
        return self._memory_statistics().get("allocated_bytes.all.current", 0)

    def memory_use(self) -> Dict[str, Any]:
        if self.settings.gpu is None:
            return {}
        statistics = self._memory_statistics()
        if statistics:
            torch.cuda.reset_peak_memory_stats(self.settings.gpu)
        return {
            "peak_bytes": statistics.get("allocated_bytes.all.peak", 0),
            "allocated_bytes": statistics.get("allocated_bytes.all.current"),
        }
