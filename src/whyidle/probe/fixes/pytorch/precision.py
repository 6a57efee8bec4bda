"""Autocast around the model's call alone: around a whole run, its cached weights go stale."""

import contextlib
from typing import Any, Optional

import torch
from torch.utils._pytree import tree_map

from ...core.fix import ALREADY
from ...core.ranks import is_one_of_several
from .loss_scaling import LossScaling
from .roots import Call, ModelFix

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Autocast(ModelFix):
    depth = 0

    def install(self) -> None:
        self._type = TYPES[self.value]
        self._state: Optional[str] = "the training loop calls no module that has weights"
        self._scaling = LossScaling(lambda: self.give_up("it overflows even with no scaling"))

    def turn(self, on: bool) -> None:
        # A rank that gives up goes on scaling, since the others do.
        self._scaling.is_on = on or (self.gave_up is not None and self.is_on)
        super().turn(on)

    def _scale_losses(self, module: Any) -> None:
        weights = list(module.parameters())
        if is_one_of_several() and id(module) not in self.loop.runtime.roots.replicated:
            self.give_up("ranks can keep one loss scale only under DistributedDataParallel")
        elif any(getattr(each, name, None) for each in weights for name in _GRADIENT_HOOKS):
            self.give_up("the job's hooks on its gradients would see them scaled")
        else:
            self._scaling.models.add(module)
            self._scaling.install()

    def changed_call(self, module: Any, call: Call) -> Call:
        device = next(module.parameters()).device.type
        unread = True
        if self.loop.runtime.roots.under_autocast:
            self._state = ALREADY
            return call
        if self.value == "fp16" and not self.loop.inference.is_possible:
            self._scale_losses(module)

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal unread
            reading, unread = self._reading_back() if unread else contextlib.ExitStack(), False
            with reading, torch.autocast(device, self._type):
                result = call(*args, **kwargs)
            # What follows was written for float32: .numpy() and many losses refuse less.
            return tree_map(self._widen, result)

        return run

    def _reading_back(self) -> Any:
        """What the model keeps for its backward pass, or its layers give, shows its type."""
        self._state = self._state and "no operator ran in " + self.value

        def pack(tensor: Any) -> Any:
            if getattr(tensor, "dtype", None) == self._type:
                self._state = None
            return tensor.detach()

        if torch.is_grad_enabled():
            return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)

        def after_layer(_layer: Any, _args: Any, result: Any) -> None:
            if torch.is_tensor(result):
                pack(result)

        return torch.nn.modules.module.register_module_forward_hook(after_layer)

    def _widen(self, value: Any) -> Any:
        is_narrow = isinstance(value, torch.Tensor) and value.dtype == self._type
        return value.float() if is_narrow else value

    def obstacle(self) -> Optional[str]:
        weight = self.loop.runtime.weight()
        if weight is not None and weight.dtype != torch.float32:
            return "the weights are not float32"
        return self._state
