"""Runs the job's optimizer fused: one kernel for all the weights.

The choice is made for each update, beneath the optimizer. So its options, its state and its
checkpoints stay the plain job's, and a GradScaler or a trainer treats it as they always did.
"""

import inspect
import sys
from typing import Any, Dict, List, Optional

import torch

from ...adapters.pytorch import private_names
from ...core.fix import ALREADY, Fix
from ...core.transparent import wraps
from .job import TorchJob

# Each is a module of torch.optim, and the function in it that makes one update.
UPDATES = ("sgd", "adam", "adamw", "adagrad")


class FusedOptimizer(Fix[TorchJob]):
    waits_for_first_step = False

    def prepare(self) -> None:
        self._state: Optional[str] = "the job's optimizer has no fused form"
        # Each is made once, since a compiled optimizer guards on the function.
        self._wrappers: Dict[Any, Any] = {}

    def apply(self) -> None:
        private_names.require("fused optimizer")
        for name in UPDATES:
            module = sys.modules["torch.optim." + name]
            update = getattr(module, name)
            if "fused" in inspect.signature(update).parameters:
                fusing = wraps(update, self.watch.hooks.is_compiling)(self._fusing(name, update))
                self.patches.replace(module, name, self._wrappers.setdefault(update, fusing))

    def line(self) -> int:
        return self.job.updates.optimizer_built_at

    def _fusing(self, name: str, update: Any) -> Any:
        def fused(*lists: Any, **options: Any) -> Any:
            if options.get("fused"):
                self._state = self._state and ALREADY
            elif self.is_on and len(lists) > 2 and lists[0]:
                hindrance = _hindrance(name, lists, options)
                self._state = self._state and hindrance
                if hindrance is None:
                    lists = lists if name == "sgd" else _with_counts_on_device(lists)
                    options.update(fused=True, foreach=False)
            return update(*lists, **options)

        return fused

    def obstacle(self) -> Optional[str]:
        return self._state


def _hindrance(name: str, lists: Any, options: Dict[str, Any]) -> Optional[str]:
    """Return why this update cannot be fused. `lists` holds weights, gradients and state."""
    weights, device = lists[0], lists[0][0].device
    if options.get("differentiable") or options.get("has_sparse_grad"):
        return "its gradients are sparse, or its updates are differentiated"
    if device.type not in (("cpu",) if name == "adagrad" else ("cpu", "cuda")):
        return "it has no fused form on this device"
    if device.type == "cpu" and torch.__version__ < (2, 4):  # type: ignore[operator]
        return "it has no fused form on this device"
    if not all(each.device == device and each.is_floating_point() for each in weights):
        return "its weights are complex, or on several devices"
    # That kernel leaves most of a 16-bit tensor as it was.
    if name == "sgd" and device.type == "cpu" and any(each.element_size() < 4 for each in weights):
        return "it has no sound fused form for 16-bit weights on a CPU"
    # The fused kernel would take uninitialised memory for the missing momentum.
    if name == "sgd" and options.get("momentum") and any(each is None for each in lists[2]):
        return "some weights have had no gradient yet"
    layouts = _layouts(weights)
    for tensors in lists[1:] if name == "sgd" else lists[1:-1]:
        if tensors and tensors[0] is not None and _layouts(tensors) != layouts:
            return "its gradients or its state differ from its weights in type or layout"
    return None


def _layouts(tensors: List[Any]) -> List[Any]:
    return [(each.dtype, each.stride()) for each in tensors]


def _with_counts_on_device(lists: Any) -> Any:
    """Copy the step counts to the device, where the kernel wants them, and advance the host's."""
    counts: List[Any] = lists[-1]
    device = lists[0][0].device
    if counts[0].device == device:
        return lists
    copies = torch.stack(counts).float().to(device, non_blocking=True).unbind()
    torch._foreach_add_(counts, 1)
    return (*lists[:-1], list(copies))
