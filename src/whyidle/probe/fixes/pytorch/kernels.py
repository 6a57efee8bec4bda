"""Fixes that have the model's own arithmetic run in faster kernels."""

import functools
from typing import Any, Optional

import torch

from ...adapters.pytorch.settings import with_unfused_attention
from ...core.fix import ALREADY, Fix
from .job import TorchJob
from .nested import map_tensors
from .roots import Call, ModelFix


class ChannelsLast(ModelFix):
    """Lays out the model's input. Convolutions follow that, so the weights stay as they are."""

    _state: Optional[str] = "the model is given no batch of pictures"

    def changed_call(self, module: Any, call: Call) -> Call:
        def run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(self._laid_out, (args, kwargs))
            # The loop may take a view of the result.
            return map_tensors(
                lambda n: n.contiguous() if _is_pictures(n) else n, call(*args, **kwargs)
            )

        return run

    def _laid_out(self, tensor: Any) -> Any:
        if not _is_pictures(tensor):
            return tensor
        result = tensor.to(memory_format=torch.channels_last)
        self._state = self._state and (ALREADY if result.stride() == tensor.stride() else None)
        return result

    def obstacle(self) -> Optional[str]:
        return self._state


def _is_pictures(tensor: Any) -> bool:
    return bool(tensor.dim() == 4 and tensor.is_floating_point() and tensor.layout is torch.strided)


def _implementations(config: Any) -> Any:
    """Return a model's attention, and that of each of its parts, such as a vision tower."""
    parts = {name: getattr(config, name, None) for name in getattr(config, "sub_configs", {})}
    own = {name: each._attn_implementation for name, each in parts.items() if each is not None}
    return {"": "eager", **own} if own else "eager"


class FusedAttention(Fix[TorchJob]):
    _changed = False

    def apply(self) -> None:
        for root in self.job.roots.modules():
            for model in with_unfused_attention(root):
                self.patches.on_undo(
                    functools.partial(model.set_attn_implementation, _implementations(model.config))
                )
                model.set_attn_implementation(self.value)
                self._changed = True

    def obstacle(self) -> Optional[str]:
        if not self._changed:
            return "the job has no model of transformers whose attention can be fused"
        is_unfused = any(map(with_unfused_attention, self.job.roots.modules()))
        return "the model keeps its own attention" if is_unfused else None
