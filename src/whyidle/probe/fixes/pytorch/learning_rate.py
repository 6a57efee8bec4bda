"""Multiplies the learning rate of every parameter group, during each update only.

Between updates the job sees its own rates, so any scheduler and any checkpoint stay as they were.
"""

from typing import Any, Callable, Optional

from ...core.fix import Fix
from ...core.patches import Patches
from .job import TorchJob


class LrScale(Fix[TorchJob]):
    waits_for_first_step = False
    _has_scaled = False

    def apply(self) -> None:
        self.patches.assign(self.job.updates, "change_options", self._scale)

    def _scale(self, optimizer: Any) -> Callable[[], None]:
        scaled = Patches()
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                scaled.on_undo(lambda g=group, own=group["lr"]: g.update(lr=own))  # type: ignore[misc]
                group["lr"], self._has_scaled = group["lr"] * float(self.value), True
        return scaled.undo

    def line(self) -> int:
        return self.job.updates.optimizer_built_at

    def obstacle(self) -> Optional[str]:
        return None if self._has_scaled else "the job has no optimizer with a learning rate"
