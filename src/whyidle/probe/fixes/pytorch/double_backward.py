"""Lets a job differentiate the gradients of a compiled call, which compiled code cannot."""

from typing import Any, Callable, List

import torch

from .graph_pair import autocast_state, differentiate
from .loss_scaling import graph_nodes
from .nested import map_tensors, tensors_in
from .replay import buffers_kept


class CompiledCall:
    """One call. If its gradients are to be differentiated, it is run again, eagerly."""

    def __init__(self, module: Any, eager: Any, batch: Any, on_rerun: Callable[[], None]) -> None:
        self._module, self._eager, self._batch, self._on_rerun = module, eager, batch, on_rerun

    def guard(self, result: Any, weights: List[Any]) -> Any:
        outputs = [each for each in tensors_in(result) if each.requires_grad]
        if not outputs:
            return result
        self._outputs = len(outputs)
        self._device = outputs[0].device.type
        self._autocast = autocast_state(self._device)
        inputs = [each for each in (*tensors_in(self._batch), *weights) if each.requires_grad]
        self._inputs = list({id(each): each for each in inputs}.values())
        guarded = iter(_Guard.apply(self, *outputs, *self._inputs))
        return map_tensors(lambda each: next(guarded) if each.requires_grad else each, result)

    def forward(self, tensors: Any) -> Any:
        return tuple(each.detach() for each in tensors[: self._outputs])

    def backward(self, node: Any, seeds: Any) -> List[Any]:
        if not torch.is_grad_enabled():
            return [*seeds, *[None] * len(self._inputs)]
        self._on_rerun()
        # The compiled nodes still run, on zeros, and what they give must not be differentiated.
        for each in graph_nodes(node):
            if type(each).__name__.startswith("CompiledFunction"):
                each.register_hook(lambda given, _: map_tensors(torch.Tensor.detach, given))
        with buffers_kept(self._module), torch.autocast(self._device, *self._autocast):
            result = self._eager(*self._batch[0], **self._batch[1])
        outputs = [each for each in tensors_in(result) if each.requires_grad]
        used = [pair for pair in zip(outputs, seeds) if pair[1] is not None]
        gradients = differentiate([n for n, _ in used], self._inputs, [n for _, n in used], True)
        return [*[None] * self._outputs, *gradients]


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: CompiledCall, *tensors: Any) -> Any:
        context.call = call
        context.set_materialize_grads(False)
        return call.forward(tensors)

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        return (None, *context.call.backward(context, seeds))
