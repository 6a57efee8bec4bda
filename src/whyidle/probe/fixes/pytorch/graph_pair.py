"""One forward pass and its backward pass as two CUDA graphs, which autograd takes for one node.

It uses torch's public `cuda.graph`, and not `make_graphed_callables`. That refuses autocast's
cache and a second backward pass, and in torch 2.13 fails if another thread pins memory meanwhile.
"""

import contextlib
from typing import Any, Callable, Iterator, List

import torch

from . import replay
from .nested import map_tensors, tensors_in
from .roots import Call, autocast_state


class GraphPair:
    def __init__(self, module: Any, call: Call, batch: Any, on_misuse: Callable[[], None]) -> None:
        self.replays, self.awaits_backward = 0, False
        self.forward_passes = 0
        self._module, self._call, self._on_misuse = module, call, on_misuse
        args, kwargs = self._batch = map_tensors(_leaf_like, batch)
        self._inputs = tensors_in(self._batch)
        self._device = self._inputs[0].device
        self._autocast = autocast_state("cuda")
        self._weights = [each for each in module.parameters() if each.requires_grad]
        # On other leaves: while a result of this run lives, it ties them to the wrong stream.
        trial = map_tensors(_leaf_like, batch)
        reason = replay.waits_for_device(
            lambda: self._effects(lambda: call(*trial[0], **trial[1]), tensors_in(trial))
        )
        if reason:
            raise RuntimeError(reason)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Casts of the weights that autocast has kept would be recorded as constants.
        torch.clear_autocast_cache()
        # The job's last loss ties the weights' gradients to a stream that cannot be recorded.
        aliases = Aliases(self._weights, lambda each: each.detach().requires_grad_())
        try:
            with replay.capturing(self._forward, self._device), aliases:
                result = call(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()
        outputs = tensors_in(result)
        self._trained = [each.requires_grad for each in outputs]
        self._seeds = [torch.zeros_like(each) for each in outputs if each.requires_grad]
        with replay.capturing(self._backward, self._device, self._forward.pool()):
            gradients = differentiate(outputs, [*self._inputs, *aliases.of.values()], self._seeds)
        # DistributedDataParallel finds the unused weights by their absence from the graph.
        count = len(self._inputs)
        used = [pair for pair in zip(self._weights, gradients[count:]) if pair[1] is not None]
        self._weights = [weight for weight, _ in used]
        self._gradients = gradients[:count] + [gradient for _, gradient in used]
        self._result = map_tensors(torch.Tensor.detach, result)

    def __call__(self, inputs: List[Any]) -> Any:
        outputs = iter(_Replay.apply(self, *inputs, *self._weights))
        return map_tensors(lambda _: next(outputs), self._result)

    def _generator(self) -> Any:
        return torch.cuda.default_generators[self._device.index]

    def forward(self, context: Any, inputs: Any) -> Any:
        self.forward_passes = context.number = self.forward_passes + 1
        context.inputs, context.offset = inputs, self._generator().get_offset()
        for static, given in zip(self._inputs, inputs):
            static.detach().copy_(given)
        self._forward.replay()
        self.awaits_backward = True
        outputs = [each.clone() for each in tensors_in(self._result)]
        context.mark_non_differentiable(*(o for o, t in zip(outputs, self._trained) if not t))
        return tuple(outputs)

    def backward(self, context: Any, given: Any) -> Any:
        seeds = [seed for seed, trained in zip(given, self._trained) if trained]
        is_first = self.awaits_backward and context.number == self.forward_passes
        # The graph serves once, and gives gradients that cannot be differentiated again.
        if torch.is_grad_enabled() or not is_first:
            self._on_misuse()
            return self._backward_eagerly(context, seeds)
        for static, seed in zip(self._seeds, seeds):
            static.copy_(seed)
        self._backward.replay()
        self.awaits_backward = False
        return [each if each is None else each.clone() for each in self._gradients]

    def _backward_eagerly(self, context: Any, seeds: List[Any]) -> List[Any]:
        """Return the gradients of an eager forward pass that has the replay's random numbers."""
        create_graph, given = torch.is_grad_enabled(), iter(context.inputs)
        args, kwargs = map_tensors(lambda _: next(given), self._batch)
        autocast = torch.autocast("cuda", *self._autocast)
        with torch.enable_grad(), self._undone():
            self._generator().set_offset(context.offset)
            with autocast:
                outputs = tensors_in(self._call(*args, **kwargs))
            return differentiate(outputs, context.inputs, seeds, create_graph)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        with replay.buffers_kept(self._module), replay.random_state_kept(self._device):
            yield

    def _effects(self, run: Callable[[], Any], inputs: List[Any]) -> List[List[Any]]:
        """Return a run's outputs and gradients, and undo what else it changed."""
        with self._undone():
            outputs = tensors_in(run())
            seeds = [each.detach().cos() for each in outputs if each.requires_grad]
            gradients = differentiate(outputs, [*inputs, *self._weights], seeds)
        return [[each.detach() for each in outputs], [g for g in gradients if g is not None]]

    def check(self, batch: Any) -> None:
        args, kwargs = own = map_tensors(_leaf_like, batch)
        inputs = tensors_in(own)
        runs = [lambda: self(inputs), *[lambda: self._call(*args, **kwargs)] * 2]
        if not all(
            replay.agrees(*parts) for parts in zip(*(self._effects(r, inputs) for r in runs))
        ):
            raise RuntimeError("its graph gives other results than the model does")


def differentiate(
    outputs: List[Any], sources: List[Any], seeds: List[Any], create_graph: bool = False
) -> List[Any]:
    wanted = [each for each in sources if each.requires_grad]
    trained = [each for each in outputs if each.requires_grad]
    found = iter(
        torch.autograd.grad(trained, wanted, seeds, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if each.requires_grad else None for each in sources]


class Aliases(torch.overrides.TorchFunctionMode):
    """Gives each operator an alias in place of any of these tensors."""

    def __init__(self, tensors: List[Any], alias: Callable[[Any], Any]) -> None:
        super().__init__()
        self.of = {id(each): alias(each) for each in tensors}

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(lambda each: self.of.get(id(each), each), (args, kwargs or {}))
        return function(*args, **kwargs)


def _leaf_like(tensor: Any) -> Any:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pair: GraphPair, *inputs: Any) -> Any:
        context.pair = pair
        return pair.forward(context, inputs)

    @staticmethod
    def backward(context: Any, *given: Any) -> Any:
        return (None, *context.pair.backward(context, given))
