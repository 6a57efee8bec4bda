"""Autocast around the model's call alone: around a whole run, its cached weights go stale."""

import contextlib
import functools
from typing import Any, List, Optional

import torch
from torch.utils._pytree import tree_map

from ...fix import ALREADY, Fix
from .roots import Call

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_SCALE = 2.0**12
STEPS_BEFORE_GROWTH = 2000


class Autocast(Fix):
    def install(self) -> None:
        self._type = TYPES[self.value]
        self._state: Optional[str] = "the training loop calls no module that has weights"
        self._scaling = LossScaling() if self.value == "fp16" else None
        self.loop.fixes.roots.search()

    def after_first_step(self) -> None:
        self.loop.fixes.roots.wrappers.append(self._cast)

    def _cast(self, module: Any, call: Call) -> Call:
        device = next(module.parameters()).device.type
        unread = True

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal unread
            if not torch.is_grad_enabled():
                return call(*args, **kwargs)
            if _is_on(device):
                self._state = self._state and ALREADY
                return call(*args, **kwargs)
            if self._scaling is not None:
                self._scaling.install()
            reading, unread = self._reading_back() if unread else contextlib.ExitStack(), False
            with reading, torch.autocast(device, self._type):
                result = call(*args, **kwargs)
            # What follows was written for float32: .numpy() and many losses refuse less.
            return tree_map(self._widen, result)

        return run

    def _reading_back(self) -> Any:
        """What the model keeps for its backward pass shows the type that it computed in."""
        self._state = self._state and "no operator ran in " + self.value

        def pack(tensor: Any) -> Any:
            if tensor.dtype == self._type:
                self._state = None
            return tensor.detach()

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)

    def _widen(self, value: Any) -> Any:
        is_narrow = isinstance(value, torch.Tensor) and value.dtype == self._type
        return value.float() if is_narrow else value

    def obstacle(self) -> Optional[str]:
        self.stack = self.loop.fixes.roots.stack
        weight = self.loop.updates.weight()
        if weight is not None and weight.dtype != torch.float32:
            return "the weights are not float32"
        return self._state


def _is_on(device: str) -> bool:
    if device == "cpu":
        return bool(torch.is_autocast_cpu_enabled())
    return bool(torch.is_autocast_enabled())


class LossScaling:
    """Scales within `backward` alone, so the job only ever sees true gradients, as clipping needs.

    After an overflow the gradients are None, and optimizers skip those.
    """

    def __init__(self) -> None:
        self._installed = False
        self._scale = FIRST_SCALE
        self._clean_passes = 0

    def install(self) -> None:
        if self._installed:
            return
        self._installed = True
        original = torch.Tensor.backward

        @functools.wraps(original)
        def backward(loss: Any, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
            weights = _leaves(loss)
            accumulated = [each.grad for each in weights if each.grad is not None]
            if accumulated:
                torch._foreach_mul_(accumulated, self._scale)
            seed = torch.ones_like(loss) if gradient is None else gradient
            original(loss, seed * self._scale, *args, **kwargs)  # type: ignore[no-untyped-call]
            self._unscale([each for each in weights if each.grad is not None])

        torch.Tensor.backward = backward  # type: ignore[assignment,method-assign]

    def _unscale(self, weights: List[Any]) -> None:
        if not weights:
            return
        gradients = [each.grad for each in weights]
        torch._foreach_mul_(gradients, 1 / self._scale)
        norms = [norm.to(gradients[0].device) for norm in torch._foreach_norm(gradients)]
        if torch.stack(norms).isfinite().all():
            self._clean_passes += 1
            if self._clean_passes % STEPS_BEFORE_GROWTH == 0:
                self._scale *= 2
            return
        self._scale, self._clean_passes = self._scale / 2, 0
        for weight in weights:
            weight.grad = None


def _leaves(loss: Any) -> List[Any]:
    """Every tensor that this loss's backward pass adds a gradient to."""
    seen, waiting, leaves = set(), [loss.grad_fn], []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            waiting.extend(following for following, _ in node.next_functions)
    return leaves
