"""Lets a job differentiate the gradients of a compiled call, which compiled code cannot."""

from typing import Any, Callable, List

import torch

from .graph_pair import Aliases, differentiate
from .loss_scaling import graph_nodes
from .nested import map_tensors, tensors_in
from .replay import buffers_kept
from .roots import autocast_state


class CompiledCall:
    """One compiled call. If its gradients are to be differentiated, it is run again, eagerly."""

    def __init__(self, module: Any, eager: Any, on_rerun: Callable[[], None]) -> None:
        self._module, self._eager, self._on_rerun = module, eager, on_rerun

    def guard(self, batch: Any, result: Any) -> Any:
        outputs = [each for each in tensors_in(result) if each.grad_fn is not None]
        if not outputs:
            return result
        given = tensors_in(batch)
        nodes = graph_nodes([each.grad_fn for each in outputs], {each.grad_fn for each in given})
        # Only those that it used: a hook on any other would be called with no gradient.
        sources = [each for each in given if each.grad_fn in nodes]
        sources += (node.variable for node in nodes if hasattr(node, "variable"))
        sources = list({id(each): each for each in sources}.values())
        self._counts = len(outputs), len(sources)
        self._device = outputs[0].device.type
        self._autocast = autocast_state(self._device)
        # The graph holds the tensors, so that the backward pass frees them.
        self._form = map_tensors(lambda _: _PLACEHOLDER, batch)
        guarded = iter(_Guard.apply(self, [*sources, *given], *outputs, *sources))
        return map_tensors(lambda each: each if each.grad_fn is None else next(guarded), result)

    def forward(self, tensors: Any) -> Any:
        return tuple(each.detach() for each in tensors[: self._counts[0]])

    def backward(self, context: Any, seeds: Any) -> List[Any]:
        outputs, sources = self._counts
        if not torch.is_grad_enabled():
            return [*seeds, *[None] * sources]
        self._on_rerun()
        # The compiled nodes still run, on zeros, and what they give must not be differentiated.
        for node in graph_nodes([context]):
            if type(node).__name__.startswith("CompiledFunction"):
                node.register_hook(lambda given, _: map_tensors(torch.Tensor.detach, given))
        saved = context.saved_tensors
        given = iter(saved[sources:])
        args, kwargs = map_tensors(lambda _: next(given), self._form)
        # An input may come from the same weights, whose earlier use is not this call's.
        aliases = Aliases(saved[:sources], lambda each: each.view_as(each))
        with buffers_kept(self._module), torch.autocast(self._device, *self._autocast), aliases:
            result = self._eager(*args, **kwargs)
        made = [each for each in tensors_in(result) if each.grad_fn is not None]
        used, seeds = zip(*(pair for pair in zip(made, seeds) if pair[1] is not None))
        gradients = differentiate(list(used), list(aliases.of.values()), list(seeds), True)
        return [*[None] * outputs, *gradients]


_PLACEHOLDER = torch.empty(0)


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: CompiledCall, saved: List[Any], *tensors: Any) -> Any:
        context.call = call
        context.save_for_backward(*saved)
        context.set_materialize_grads(False)
        return call.forward(tensors)

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        return (None, None, *context.call.backward(context, seeds))
