"""Fixes that flip one of torch's process-wide settings."""

from typing import Any, Optional

import torch

from ...adapters.pytorch.settings import memory_statistics
from ...core.fix import ALREADY, Fix
from ...core.stacks import NO_STACK
from ...core.transparent import wraps
from ..interpreter import LaunchBlocking, RareCalls, Skippable

MOST_CACHED_PER_FREE_BYTE = 0.5


class _Switch(Fix):
    """Set after the first step, so that it overrides the job's own choice."""

    _before: Any = None

    def wanted(self) -> Any:
        return self.value == "true"

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def after_first_step(self) -> None:
        self._before = self.read()
        self.turn(self.is_on)

    def turn(self, on: bool) -> None:
        self.is_on = on
        self.write(self.wanted() if on else self._before)

    def obstacle(self) -> Optional[str]:
        if self._before == self.wanted():
            return ALREADY
        return None if self.read() == self.wanted() else "the job sets it back while it trains"


class _CompilerGuarded(_Switch):
    """torch.compile guards on this setting, so each turn of it could compile the model again."""

    def can_turn(self) -> bool:
        return not self.loop.runtime.forwards.compiled


class Threads(_CompilerGuarded):
    def wanted(self) -> int:
        return int(self.value)

    def read(self) -> int:
        return torch.get_num_threads()

    def write(self, value: int) -> None:
        self.stack = self.loop.runtime.settings.set_at.get("threads", NO_STACK)
        torch._C.set_num_threads(value)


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
        gpu = self.loop.runtime.settings.gpu
        if gpu is None or torch.cuda.get_device_capability(gpu) < (8, 0):
            return "TF32 needs a GPU of compute capability 8.0 or more"
        return super().obstacle()


class CudnnBenchmark(_Switch):
    def read(self) -> bool:
        return bool(torch.backends.cudnn.benchmark)

    def write(self, value: bool) -> None:
        torch.backends.cudnn.benchmark = value

    def obstacle(self) -> Optional[str]:
        if self.loop.runtime.settings.gpu is None or not torch.backends.cudnn.enabled:
            return "the job does not use cuDNN"
        return super().obstacle()


class EmptyCache(RareCalls):
    @classmethod
    def prepare(cls, loop: Any) -> None:
        cls.function = Skippable(torch.cuda, "empty_cache")
        torch.cuda.memory.empty_cache = torch.cuda.empty_cache

    def is_needed(self) -> bool:
        """Another library or process may be waiting for the memory that torch has cached."""
        gpu = self.loop.runtime.settings.gpu
        if gpu is None:
            return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]
        statistics = memory_statistics(gpu)
        if not statistics:
            return True
        cached = (
            statistics["reserved_bytes.all.current"] - statistics["allocated_bytes.all.current"]
        )
        return bool(cached > MOST_CACHED_PER_FREE_BYTE * torch.cuda.mem_get_info(gpu)[0])


class DebugOff(Fix):
    _held_off = False

    def can_turn(self) -> bool:
        return not self.loop.settings.get("launch_blocking")  # CUDA reads that as it starts.

    def install(self) -> None:
        original = self._set = torch.set_anomaly_enabled
        self._held_off = self._asked = torch.is_anomaly_enabled()
        self.stack = self.loop.runtime.settings.set_at.get("anomaly_detection", NO_STACK)

        @wraps(original)
        def set_anomaly_enabled(enabled: bool, *args: Any, **kwargs: Any) -> None:
            self._asked = enabled
            if enabled and not self._held_off:
                self._held_off, self.stack = True, self.loop.watch.here()
            original(enabled and not self.is_on, *args, **kwargs)

        torch.set_anomaly_enabled = set_anomaly_enabled

    def turn(self, on: bool) -> None:
        self.is_on = on
        self._set(self._asked and not on)

    def obstacle(self) -> Optional[str]:
        if torch.is_anomaly_enabled():
            return "anomaly detection is still on"
        if self._held_off or (
            LaunchBlocking.held_off and self.loop.runtime.settings.gpu is not None
        ):
            return None
        return "the job turns no debug switch on"
