"""Fixes that flip one of torch's process-wide settings."""

import functools
import inspect
import os
from typing import Any, Optional

import torch

from ...adapters.pytorch import private_names
from ...adapters.pytorch.settings import checkpointing_flags, memory_statistics
from ...core.fix import ALREADY, Fix
from ...core.patches import Interceptor
from ...core.stacks import NO_STACK
from ...core.transparent import wraps
from ..interpreter import LaunchBlocking, RareCalls
from .job import TorchJob

MOST_CACHED_PER_FREE_BYTE = 0.5


class _Setting(Fix[TorchJob]):
    _before: Any = None

    def wanted(self) -> Any:
        return self.value == "true"

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def apply(self) -> None:
        self._before = self.read()
        self.patches.on_undo(functools.partial(self.write, self._before))
        self.write(self.wanted())

    def obstacle(self) -> Optional[str]:
        if self._before == self.wanted():
            return ALREADY
        return None if self.read() == self.wanted() else "the job sets it back while it trains"


class _CompilerGuarded(_Setting):
    """A setting that torch.compile guards on, so that each switch could compile the model again."""

    def can_switch(self) -> bool:
        return not self.job.module_hook.is_suspended


class Threads(_CompilerGuarded):
    def wanted(self) -> int:
        return int(self.value)

    def read(self) -> int:
        return torch.get_num_threads()

    def write(self, value: int) -> None:
        inspect.unwrap(torch.set_num_threads)(value)  # The hook would take this for the job's line.

    def line(self) -> int:
        return self.job.settings.set_at.get("threads", NO_STACK)


class Tf32(_CompilerGuarded):
    def read(self) -> bool:
        # Once the job has used either of torch's two settings, the other's getter may raise.
        matmul: Any = torch.backends.cuda.matmul
        if hasattr(torch.backends, "fp32_precision"):
            return bool(matmul.fp32_precision == "tf32")
        return bool(matmul.allow_tf32)

    def write(self, value: bool) -> None:
        if self.read() != value:
            torch.backends.cuda.matmul.allow_tf32 = value  # This keeps both settings in step.

    def obstacle(self) -> Optional[str]:
        gpu = self.job.settings.gpu
        if gpu is None or torch.cuda.get_device_capability(gpu) < (8, 0):
            return "TF32 needs a GPU of compute capability 8.0 or more"
        return super().obstacle()


class CudnnBenchmark(_Setting):
    def read(self) -> bool:
        return bool(torch.backends.cudnn.benchmark)

    def write(self, value: bool) -> None:
        torch.backends.cudnn.benchmark = value

    def obstacle(self) -> Optional[str]:
        if self.job.settings.gpu is None or not torch.backends.cudnn.enabled:
            return "the job does not use cuDNN"
        return super().obstacle()


class ValidateArgs(_Setting):
    def read(self) -> bool:
        private_names.require("argument checks")
        return bool(torch.distributions.Distribution._validate_args)

    def write(self, value: bool) -> None:
        torch.distributions.Distribution.set_default_validate_args(value)


class CheckpointingOff(Fix[TorchJob]):
    _changed = False

    def apply(self) -> None:
        for model in self.job.roots.modules():
            for module, name in checkpointing_flags(model):
                self.patches.assign(module, name, False)
                self._changed = True

    def obstacle(self) -> Optional[str]:
        if not self._changed:
            return "the model has no flag that turns checkpointing on"
        is_on = any(map(checkpointing_flags, self.job.roots.modules()))
        return "the job sets it back while it trains" if is_on else None


class EmptyCache(RareCalls):
    job: TorchJob

    def calls(self) -> Interceptor:
        return self.job.empty_cache

    def is_needed(self) -> bool:
        # Another library or process may be waiting for the memory that torch has cached.
        gpu = self.job.settings.gpu
        if gpu is None:
            return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]
        statistics = memory_statistics(gpu)
        if not statistics:
            return True
        cached = (
            statistics["reserved_bytes.all.current"] - statistics["allocated_bytes.all.current"]
        )
        return bool(cached > MOST_CACHED_PER_FREE_BYTE * torch.cuda.mem_get_info(gpu)[0])


class DebugOff(Fix[TorchJob]):
    waits_for_first_step = False
    _held_off = False

    def can_switch(self) -> bool:
        # CUDA reads that as it starts.
        return self.job.settings.gpu is None or os.environ.get("CUDA_LAUNCH_BLOCKING") != "1"

    def apply(self) -> None:
        original, asked = torch.set_anomaly_enabled, [torch.is_anomaly_enabled()]
        self._held_off |= asked[0]

        @wraps(original)
        def set_anomaly_enabled(enabled: bool, *args: Any, **kwargs: Any) -> None:
            asked[0] = enabled
            if enabled:
                self._held_off = True
                self.note_line()
            original(enabled and not self.is_on, *args, **kwargs)

        self.patches.on_undo(lambda: original(asked[0]))
        self.patches.replace(torch, "set_anomaly_enabled", set_anomaly_enabled)
        original(False)

    def line(self) -> int:
        return self.job.settings.set_at.get("anomaly_detection", self.stack)

    def obstacle(self) -> Optional[str]:
        if torch.is_anomaly_enabled():
            return "anomaly detection is still on"
        if self._held_off or (LaunchBlocking.held_off and self.job.settings.gpu is not None):
            return None
        return "the job turns no debug switch on"
