"""Autocast around the model's call alone: around a whole run, its cached weights go stale."""

import contextlib
from typing import Any, Optional

import torch

from ...adapters.pytorch import private_names
from ...core.fix import ALREADY
from ...core.ranks import is_one_of_several
from .loss_scaling import LossScaling
from .nested import map_tensors
from .roots import Call, ModelFix, is_under_autocast

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Autocast(ModelFix):
    def prepare(self) -> None:
        self._type = TYPES.get(self.value, torch.float32)
        self._state: Optional[str] = "the training loop calls no module that has weights"
        self._scaling = LossScaling(lambda: self.give_up("it overflows even with no scaling"))
        self._weights_are_narrow = False

    def apply(self) -> None:
        super().apply()
        if self.is_on and self._scaling.models:
            self._scaling.start()
            # A rank that gives up goes on scaling until it is switched off, since the others do.
            if not is_one_of_several():
                self.patches.on_undo(self._scaling.stop)

    def switch(self, on: bool) -> None:
        super().switch(on)
        if not on:
            self._scaling.stop()

    def _scale_losses(self, module: Any) -> None:
        private_names.require("loss scaling")
        weights = list(module.parameters())
        if is_one_of_several() and id(module) not in self.job.roots.replicated:
            self.give_up("ranks can keep one loss scale only under DistributedDataParallel")
        elif any(each._backward_hooks or each._post_accumulate_grad_hooks for each in weights):
            self.give_up("the job's hooks on its gradients would see them scaled")
        else:
            self._scaling.models.add(module)

    def changed_call(self, module: Any, call: Call) -> Call:
        weight, unread = next(module.parameters()), True
        device = weight.device.type
        self._weights_are_narrow |= weight.dtype != torch.float32
        if self.job.roots.under_autocast:
            self._state = ALREADY
            return call
        if self.value == "fp16" and not self.job.inference.is_possible:
            self._scale_losses(module)

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal unread
            if unread and is_under_autocast():  # No hook sees into a model that is compiled.
                self._state = ALREADY
                return call(*args, **kwargs)
            reading, unread = self._reading_back() if unread else contextlib.ExitStack(), False
            with reading, torch.autocast(device, self._type):
                result = call(*args, **kwargs)
            # What follows was written for float32: .numpy() and many losses refuse less.
            return map_tensors(self._widen, result)

        return run

    def _reading_back(self) -> Any:
        """Return a context that notes whether any operator runs in the narrow type."""
        self._state = self._state and "no operator ran in " + self.value

        def pack(tensor: Any) -> Any:
            if getattr(tensor, "dtype", None) == self._type:
                self._state = None
            return tensor.detach()

        if torch.is_grad_enabled():
            return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)

        def after_layer(_layer: Any, result: Any) -> None:
            if torch.is_tensor(result):
                pack(result)

        listening, listeners = contextlib.ExitStack(), self.job.module_hook.after
        listeners.add(self.name, after_layer)
        listening.callback(listeners.discard, after_layer)
        return listening

    def _widen(self, tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == self._type else tensor

    def obstacle(self) -> Optional[str]:
        return "the weights are not float32" if self._weights_are_narrow else self._state
