"""Fixes that flip one of torch's process-wide settings."""

import functools
from typing import Any, Optional

import torch

from ...fix import ALREADY, Fix
from ...stacks import NO_STACK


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
        self.write(self.wanted())

    def obstacle(self) -> Optional[str]:
        if self._before == self.wanted():
            return ALREADY
        return None if self.read() == self.wanted() else "the job sets it back while it trains"


class Threads(_Switch):
    def wanted(self) -> int:
        return int(self.value)

    def read(self) -> int:
        return torch.get_num_threads()

    def write(self, value: int) -> None:
        self.stack = self.loop.settings.set_at.pop("threads", NO_STACK)
        torch.set_num_threads(value)


class Tf32(_Switch):
    def read(self) -> bool:
        return torch.get_float32_matmul_precision() != "highest"

    def write(self, value: bool) -> None:
        torch.set_float32_matmul_precision("high" if value else "highest")

    def obstacle(self) -> Optional[str]:
        if not self.loop.settings.uses_gpu() or torch.cuda.get_device_capability() < (8, 0):
            return "TF32 needs a GPU of compute capability 8.0 or more"
        return super().obstacle()


class CudnnBenchmark(_Switch):
    def read(self) -> bool:
        return bool(torch.backends.cudnn.benchmark)

    def write(self, value: bool) -> None:
        torch.backends.cudnn.benchmark = value

    def obstacle(self) -> Optional[str]:
        if not (self.loop.settings.uses_gpu() and torch.backends.cudnn.enabled):
            return "the job does not use cuDNN"
        return super().obstacle()


class DebugOff(Fix):
    _held_off = False

    def install(self) -> None:
        original = torch.set_anomaly_enabled

        @functools.wraps(original)
        def set_anomaly_enabled(enabled: bool, *args: Any, **kwargs: Any) -> None:
            if enabled and not self._held_off:
                self._held_off, self.stack = True, self.loop.watch.here()
            original(False, *args, **kwargs)

        torch.set_anomaly_enabled = set_anomaly_enabled

    def obstacle(self) -> Optional[str]:
        if torch.is_anomaly_enabled():
            return "anomaly detection is still on"
        if self._held_off or (self.plan.unblocked_launches and self.loop.settings.uses_gpu()):
            return None
        return "the job turns no debug switch on"
