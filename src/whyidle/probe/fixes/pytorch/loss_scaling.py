"""Keeps fp16 gradients from vanishing, in a job that knows nothing of loss scaling."""

import weakref
from typing import Any, Callable, Container, Dict, List, Set

import torch
from torch.nn.parallel import DistributedDataParallel

from ...core.patches import Patches
from ...core.transparent import wraps

FIRST_SCALE = 2.0**12
STEPS_BEFORE_GROWTH = 2000


class LossScaling:
    """Scales within `backward` alone, so the job only ever sees true gradients, as clipping needs.

    After an overflow the gradients are zero. Ranks average scaled gradients, so they must keep one
    scale: each judges an overflow only by gradients that have been averaged, and so are the same.
    """

    def __init__(self, on_hopeless: Callable[[], None]) -> None:
        self._on_hopeless = on_hopeless
        self.is_on = False
        self._patches = Patches()
        self._scale = FIRST_SCALE
        self._clean_passes = 0
        self._replicas: Any = weakref.WeakKeyDictionary()  # Whether each averages this pass.
        # The loss's graph does not lead to weights that a reentrant checkpoint runs again.
        self.models: Any = weakref.WeakSet()

    def stop(self) -> None:
        self._patches.undo()

    def start(self) -> None:
        self._patches.assign(self, "is_on", True)
        original: Any = torch.Tensor.backward
        replicate: Any = DistributedDataParallel.forward

        @wraps(replicate)
        def forward(replica: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                self._replicas[replica] = replica.require_backward_grad_sync
            return replicate(replica, *args, **kwargs)

        @wraps(original)
        def backward(loss: Any, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
            if not self.is_on:
                return original(loss, gradient, *args, **kwargs)  # type: ignore[no-any-return]
            models = [*self.models, *self._replicas]
            weights = {id(each): each for model in models for each in model.parameters()}
            weights.update(graph_leaves(loss))
            _multiply(_gradients(weights.values()), self._scale)
            seed = torch.ones_like(loss) if gradient is None else gradient
            try:
                original(loss, seed * self._scale, *args, **kwargs)
            finally:
                _multiply(_gradients(weights.values()), 1 / self._scale)
            return self._judge(_gradients(weights.values()))

        self._patches.replace(DistributedDataParallel, "forward", forward)
        self._patches.replace(torch.Tensor, "backward", backward)

    def _judge(self, gradients: List[Any]) -> None:
        # Under no_sync() an overflow is kept, and reaches every rank with the next average.
        if not all(self._replicas.values()):
            return
        shared = _gradients(each for replica in self._replicas for each in replica.parameters())
        if _are_finite(shared or gradients):
            self._clean_passes += 1
            if self._clean_passes % STEPS_BEFORE_GROWTH == 0:
                self._scale *= 2
            if 0 < len(shared) < len(gradients):
                averaged = set(map(id, shared))
                own = [each for each in gradients if id(each) not in averaged]
                _zero([] if _are_finite(own) else own)
            return
        _zero(gradients)
        self._scale, self._clean_passes = self._scale / 2, 0
        if self._scale < 1:
            self._scale = 1
            self._on_hopeless()


def _gradients(weights: Any) -> List[Any]:
    return [each.grad for each in weights if each.grad is not None]


def _multiply(gradients: List[Any], factor: float) -> None:
    if gradients:
        torch._foreach_mul_(gradients, factor)


def _zero(gradients: List[Any]) -> None:
    for gradient in gradients:
        gradient.zero_()


def _are_finite(gradients: List[Any]) -> bool:
    if not gradients:
        return True
    norms = torch._foreach_norm([each._values() if each.is_sparse else each for each in gradients])
    return bool(torch.stack([norm.to(norms[0].device) for norm in norms]).isfinite().all())


def graph_nodes(starts: List[Any], ends: Container[Any] = ()) -> Set[Any]:
    """Return every node that a backward pass from these reaches, going no further than `ends`."""
    seen, waiting = set(), list(starts)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(() if node in ends else (each for each, _ in node.next_functions))
    return seen


def graph_leaves(loss: Any) -> Dict[int, Any]:
    """Return every tensor that this loss's backward pass adds a gradient to."""
    leaves = (each.variable for each in graph_nodes([loss.grad_fn]) if hasattr(each, "variable"))
    return {id(each): each for each in leaves}
