"""Keeps each step's loss and a look at the weights, without making the host wait for a GPU."""

from typing import Any, Dict, List, Optional, Tuple

import torch

from ...digest import digest
from ...hooks import Args, Hooks

MOST_LOSSES = 200000
VALUES_COMPARED = 4096


class Losses:
    def __init__(self) -> None:
        self._losses: List[Tuple[int, Any]] = []
        self._unscaled: Any = None
        self._first_weights: Any = None

    def install(self, hooks: Hooks) -> None:
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        hooks.patch("loss", scaler, "scale", self._before_scaling)

    def _before_scaling(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._unscaled = args[1] if len(args) > 1 else None

    def keep(self, step: int, outputs: Any) -> None:
        loss, self._unscaled = outputs if self._unscaled is None else self._unscaled, None
        loss = loss[0] if isinstance(loss, (tuple, list)) else loss
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and len(self._losses) < MOST_LOSSES:
            self._losses.append((step, _local(loss).clone()))

    def by_step(self, steps: int) -> List[Optional[str]]:
        """As text, since JSON has no NaN. A step's backward passes add up."""
        sums: Dict[int, float] = {}
        for step, loss in self._losses:
            sums[step] = sums.get(step, 0.0) + loss.item()
        return [repr(sums[step]) if step in sums else None for step in range(steps)]

    def note_weights(self, weight: Any) -> None:
        if weight is not None:
            self._first_weights = _some_of(weight).clone()

    def weights_moved(self, weight: Any) -> Optional[bool]:
        if weight is None or self._first_weights is None:
            return None
        now = _some_of(weight)
        return now.shape != self._first_weights.shape or not torch.equal(now, self._first_weights)


def checksum(weights: List[Any]) -> Optional[int]:
    """Replicas that agree have the same one."""
    return digest([_some_of(each).cpu() for each in weights]) if weights else None


def _local(tensor: Any) -> Any:
    """Reading a sharded tensor whole would run a collective that the other ranks do not."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _some_of(weight: Any) -> Any:
    values = _local(weight).reshape(-1)
    return values[:: len(values) // VALUES_COMPARED | 1]
