"""Builds the job's optimizers fused: one kernel for all the weights."""

import functools
import inspect
import weakref
from typing import Any, Optional

import torch

from ...fix import ALREADY, Fix


class FusedOptimizer(Fix):
    def install(self) -> None:
        self._fused: Any = weakref.WeakKeyDictionary()  # Whether it was our doing.
        for name in ("Adam", "AdamW", "SGD", "Adagrad"):
            kind = getattr(torch.optim, name)
            if "fused" in inspect.signature(kind.__init__).parameters:
                kind.__init__ = self._building_fused(kind.__init__)
        base: Any = torch.optim.Optimizer
        base.load_state_dict = self._staying_fused(base.load_state_dict)

    def _building_fused(self, original: Any) -> Any:
        @functools.wraps(original)
        def build(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            ours = not (kwargs.get("fused") or kwargs.get("differentiable"))
            if ours:
                kwargs.update(fused=True, foreach=None)
                self.stack = self.loop.watch.here()
            original(optimizer, *args, **kwargs)
            self._fused[optimizer] = ours  # AdamW builds on Adam, and the outer call knows best.

        return build

    def _staying_fused(self, original: Any) -> Any:
        """A checkpoint holds the options that it was saved with, and loading restores them."""

        @functools.wraps(original)
        def load_state_dict(optimizer: Any, state_dict: Any) -> Any:
            if self._fused.get(optimizer):
                groups = [dict(g, fused=True, foreach=None) for g in state_dict["param_groups"]]
                state_dict = dict(state_dict, param_groups=groups)
            return original(optimizer, state_dict)

        return load_state_dict

    def obstacle(self) -> Optional[str]:
        weight = self.loop.updates.weight()
        for optimizer, ours in self._fused.items():
            for group in optimizer.param_groups:
                if group.get("fused") and any(each is weight for each in group["params"]):
                    return None if ours else ALREADY
        return "the job's optimizer has no fused form"
