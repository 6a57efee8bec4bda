"""Joins PyTorch's hooks into the events of a training loop."""

import threading
from typing import Any, Dict, Optional

import torch

from ...core.clock import now_ns
from ...core.loop import Loop
from ...core.runtime import Runtime
from ...core.watch import WARM_UP_STEPS
from .device_clock import DeviceClock, record_event
from .forwards import Forwards
from .graph_steps import GraphSteps
from .inference import ModelCalls
from .loaders import Loaders
from .module_log import ModuleLog
from .profiler import Profiler, config_for_all_threads, hangs_with_graphs
from .rollouts import Rollouts
from .settings import Settings, memory_statistics
from .top_level import TopLevelCalls
from .updates import Updates


class PyTorch(Runtime):
    has_device_clock = is_eager = True

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.settings = Settings(loop)
        self.profiler = Profiler(loop)
        self.loaders = Loaders(loop)
        self.top_level = TopLevelCalls(loop)
        self.model_calls = ModelCalls(loop, self)
        self.rollouts = Rollouts(loop, self)
        self.modules = ModuleLog(loop)
        self.forwards = Forwards(loop, self.loaders, self.rollouts)
        self.updates = Updates(loop, self)
        self.graph_steps = GraphSteps(loop, self.after_replay)
        self.parts: Any = (self.updates, self.loaders, self.forwards, self.profiler, self.settings)
        self.parts += (self.model_calls, self.rollouts)
        self.device_clock = DeviceClock(loop.watch)
        self.roots: Any = None  # For the fixes that change how the model is called.
        self.stand_in: Any = None  # And for those that change the loader.
        self.job_loaders: Any = None
        loop.on_stall = self.forwards.arm  # Perhaps an evaluation that never called eval().
        loop.on_restart.append(self._restart)

    def _restart(self) -> None:
        self._loop.runtime = self
        self.updates.leave_fast_path()
        for part in (*self.parts, self.device_clock, self.modules):
            part.reset()
        self.top_level.listen(self.model_calls)

    def begin_training(self) -> None:
        if self._loop.inference.is_possible:
            self.top_level.stop()
            if self._loop.inference.end():
                self.loaders.forget_inference()
                self.rollouts.check_next_batches()

    def is_stepping(self) -> bool:
        """Whether a batch or a call of the model now is a step's, and not an evaluation's."""
        return torch.is_grad_enabled() or self._loop.inference.is_possible

    def weight(self) -> Any:
        weight = self.model_calls.weight() if self._loop.inference.is_on else self.updates.weight()
        return weight if torch.is_tensor(weight) else None

    def before_backward(self) -> None:
        watch = self._loop.watch
        self.begin_training()
        self.forwards.settle()
        self.loaders.settle()
        self.settings.check_backward()
        watch.backward_passes += 1
        if watch.steps < WARM_UP_STEPS and watch.backward_passes < 8:
            watch.note_training_call(takes_batch=False)

    def after_backward(self) -> None:
        if self._loop.window.wanted_elsewhere:
            self._loop.window.close()
        if self._loop.in_detail:
            self.forwards.arm()

    def after_replay(self) -> None:
        self.begin_training()
        self._loop.leave_fast_path()
        self.updates.is_regular = False  # The fast path would not see the replays.
        self._loop.watch.backward_passes += 1
        self.loaders.settle()
        self.after_update(now_ns(), False)

    def after_update(self, end_ns: Optional[int], inferred: bool) -> None:
        """`end_ns` is None for a second optimizer, whose update belongs to the same step."""
        if self.graph_steps.capturing:
            return self.graph_steps.note_update()
        # After a second optimizer's own backward pass, the step's batch has been counted already.
        self.forwards.skip_next_batch = end_ns is None and self._loop.watch.backward_passes > 0
        if end_ns is None:
            return None
        self._loop.hooks.attempt("rollouts", self.rollouts.after_update)
        if not self._loop.watch.backward_passes:
            self.forwards.settle()
            self.loaders.settle()
            self.forwards.arm()
        return self._loop.end_call(end_ns, inferred)

    def before_compile(self) -> None:
        self.forwards.compiled = True
        self.forwards.remove_hooks()
        self.rollouts.remove_hook()
        self.modules.remove_hooks()

    def trace_modules(self, is_on: bool) -> None:
        self.modules.start() if is_on and not self.forwards.compiled else self.modules.stop()

    def read_settings(self) -> Dict[str, Any]:
        facts = {"compiled": self.forwards.compiled, "fused_optimizer": self.updates.is_fused()}
        return {
            **self.settings.read(self.weight()),
            **facts,
            "optimizer": self.updates.optimizer_name(),
        }

    def after_step(self, end_ns: int) -> None:
        if self.settings.gpu is not None:
            self.device_clock.mark(end_ns, self.settings.gpu)
        if self.roots is not None and not self._loop.inference.is_in_doubt:
            self.roots.end_search()

    def drain(self) -> None:
        if self.settings.gpu is not None:
            torch.cuda.synchronize(self.settings.gpu)

    def finish_steps(self) -> None:
        self.device_clock.finish()

    def has_unannounced_update(self) -> bool:
        return self.updates.has_uncounted_update()

    def enter_fast_path(self) -> bool:
        inference = self._loop.inference
        if inference.generates if inference.is_on else not self.updates.enter_fast_path():
            return False
        self._loop.fast_iterator = self.loaders.training.iterator if self.loaders.training else 0
        self.forwards.disarm()
        return True

    def leave_fast_path(self) -> None:
        self.updates.leave_fast_path()
        self.forwards.arm()

    def training_loader(self) -> Any:
        loader = self.loaders.training
        return loader if loader and loader.workers else None

    def profiler_obstacle(self) -> Optional[str]:
        if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
            return "another profiler was running"
        if threading.current_thread().daemon and not config_for_all_threads():
            return "training runs on a daemon thread, which may end without warning"
        if self.graph_steps.has_captured and hangs_with_graphs():
            return "under CUDA 11, profiling a job that uses CUDA graphs can hang it"
        return None

    def can_switch_profiler(self) -> bool:
        """In a backward pass its state is the autograd engine's, and a capture allows no sync."""
        return not (self.updates.in_backward or self.graph_steps.capturing)

    def can_stop_profiler_here(self) -> bool:
        return self.profiler.can_stop_here()

    def start_profiler(self, folder: str) -> None:
        self.profiler.start(self.settings.gpu)

    def stop_profiler(self, folder: str, keeps_running: bool) -> None:
        self.profiler.stop(folder, keeps_running)

    def describe_anew(self) -> None:
        self.loaders.describe_anew()

    def mark_time(self) -> Any:
        """A GPU is not drained here: the host must keep the lead that it has in a real run."""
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
