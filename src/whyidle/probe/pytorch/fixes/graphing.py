"""Replays the model's forward and backward passes as CUDA graphs, one pair for each shape.

The loss and the update are the job's own code, which cannot be recorded from outside.
"""

from typing import Any, Callable, List, Optional

import torch

from ...fix import Fix
from .. import replay
from ..nested import map_tensors, tensors_in
from .roots import Call

CHECKED_REPLAYS = (1, 2, 32)


class CudaGraph(Fix):
    def install(self) -> None:
        self._all: List[replay.Graphs] = []
        self._reason = "the model was not called again with the same shapes"
        self._replays = 0
        self.loop.fixes.roots.search()

    def after_first_step(self) -> None:
        self.loop.fixes.roots.wrappers.append(self._graphed)

    def _note(self, reason: str) -> None:
        self._reason = reason

    def _graphed(self, module: Any, call: Call) -> Call:
        graphs = replay.Graphs(self._note)
        self._all.append(graphs)

        def run(*args: Any, **kwargs: Any) -> Any:
            batch = (args, kwargs)
            inputs = tensors_in(batch)
            if not (torch.is_grad_enabled() and module.training):
                return call(*args, **kwargs)
            if not inputs or not all(each.is_cuda for each in inputs):
                graphs.give_up("", replay.NO_GPU)
                return call(*args, **kwargs)
            shape = replay.shape_of((batch, torch.is_autocast_enabled()))
            pair = graphs.recorded.get(shape)
            if pair is None and graphs.wants_one(shape):
                pair = self._unobserved(graphs, shape, lambda: _Pair(module, call, batch))
                graphs.recorded.update({shape: pair} if pair else {})
            # A second call before the backward pass would overwrite what the first one saved.
            if pair is None or pair.awaits_backward:
                return call(*args, **kwargs)
            pair.replays += 1
            if pair.replays in CHECKED_REPLAYS and not self._unobserved(
                graphs, shape, lambda: pair.check(batch)
            ):
                return call(*args, **kwargs)
            self._replays += 1
            return pair(inputs)

        return run

    def _unobserved(self, graphs: replay.Graphs, shape: str, action: Callable[[], Any]) -> Any:
        """Recording and checking are one-off work, like compiling."""
        entered = self.loop.watch.enter()
        try:
            return action()
        except RuntimeError as error:
            return graphs.give_up(shape, str(error).partition("\n")[0])
        finally:
            self.loop.watch.leave("compile", entered)

    def obstacle(self) -> Optional[str]:
        self.stack = self.loop.fixes.roots.stack
        if self._replays and any(each.recorded for each in self._all):
            return None
        return "the model cannot be replayed: " + self._reason


class _Pair:
    def __init__(self, module: Any, call: Call, batch: Any) -> None:
        self.replays, self.awaits_backward = 0, False
        self._module, self._call = module, call
        args, kwargs = static = map_tensors(_leaf_like, batch)
        self._inputs = tensors_in(static)
        self._weights = [each for each in module.parameters() if each.requires_grad]
        reason = replay.waits_for_device(
            lambda: self._effects(lambda: call(*args, **kwargs), self._inputs)
        )
        if reason:
            raise RuntimeError(reason)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Casts of the weights that autocast has kept would be recorded as constants.
        torch.clear_autocast_cache()
        aliases = _Aliases(self._weights)
        try:
            with torch.cuda.graph(self._forward, capture_error_mode="thread_local"), aliases:
                result = call(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()
        outputs = tensors_in(result)
        self._trained = [each.requires_grad for each in outputs]
        self._seeds = [torch.zeros_like(each) for each in outputs if each.requires_grad]
        with torch.cuda.graph(
            self._backward, self._forward.pool(), capture_error_mode="thread_local"
        ):
            self._gradients = _differentiate(
                outputs, [*self._inputs, *aliases.of.values()], self._seeds
            )
        self._result = map_tensors(torch.Tensor.detach, result)

    def __call__(self, inputs: List[Any]) -> Any:
        outputs = iter(_Replay.apply(self, *inputs, *self._weights))  # type: ignore[no-untyped-call]
        return map_tensors(lambda _: next(outputs), self._result)

    def forward(self, context: Any, inputs: Any) -> Any:
        for static, given in zip(self._inputs, inputs):
            static.detach().copy_(given)
        self._forward.replay()
        self.awaits_backward = True
        outputs = [each.clone() for each in tensors_in(self._result)]
        context.mark_non_differentiable(*(o for o, t in zip(outputs, self._trained) if not t))
        return tuple(outputs)

    def backward(self, given: Any) -> Any:
        for static, seed in zip(self._seeds, (g for g, t in zip(given, self._trained) if t)):
            static.copy_(seed)
        self._backward.replay()
        self.awaits_backward = False
        return [each if each is None else each.clone() for each in self._gradients]

    def _effects(self, run: Callable[[], Any], inputs: List[Any]) -> List[List[Any]]:
        """Its outputs and gradients. The buffers and the random state are put back."""
        buffers = [(each, each.clone()) for each in self._module.buffers()]
        with torch.random.fork_rng([inputs[0].device]):
            outputs = tensors_in(run())
            seeds = [each.detach().cos() for each in outputs if each.requires_grad]
            gradients = _differentiate(outputs, [*inputs, *self._weights], seeds)
        for buffer, saved in buffers:
            buffer.copy_(saved)
        return [[each.detach() for each in outputs], [g for g in gradients if g is not None]]

    def check(self, batch: Any) -> bool:
        args, kwargs = own = map_tensors(_leaf_like, batch)
        inputs = tensors_in(own)
        runs = [lambda: self(inputs), *[lambda: self._call(*args, **kwargs)] * 2]
        if not all(
            replay.agrees(*parts) for parts in zip(*(self._effects(r, inputs) for r in runs))
        ):
            raise RuntimeError("its graph gives other results than the model does")
        return True


def _differentiate(outputs: List[Any], sources: List[Any], seeds: List[Any]) -> List[Any]:
    wanted = [each for each in sources if each.requires_grad]
    trained = [each for each in outputs if each.requires_grad]
    found = iter(torch.autograd.grad(trained, wanted, seeds, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in sources]


class _Aliases(torch.overrides.TorchFunctionMode):
    """The job's last loss ties the weights' gradients to a stream that cannot be recorded."""

    def __init__(self, weights: List[Any]) -> None:
        super().__init__()
        self.of = {id(each): each.detach().requires_grad_() for each in weights}

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(lambda each: self.of.get(id(each), each), (args, kwargs or {}))
        return function(*args, **kwargs)


def _leaf_like(tensor: Any) -> Any:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pair: _Pair, *inputs: Any) -> Any:
        context.pair = pair
        return pair.forward(context, inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *given: Any) -> Any:
        return (None, *context.pair.backward(given))
