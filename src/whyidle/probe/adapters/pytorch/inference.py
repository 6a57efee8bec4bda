"""Tells the core of the calls of a model that nothing trains."""

import weakref
from typing import Any, Callable, Optional

import torch

from ...core.hooks import Args
from ...core.inference import Inference
from ...core.steps import WARM_UP_STEPS, Counts
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ...core.weak import WeakMap
from .batches import BatchCounter, leaves_of
from .engine import EngineState
from .loaders import Loaders
from .rollouts import Rollouts
from .top_level import TopLevelListener

# Padded batches may grow by one position by chance.
FEWEST_CONTINUATIONS = 3


def _extends(ids: Any, earlier: Any) -> bool:
    """Whether the first row is one of the earlier rows, in any order, with one more token."""
    return bool(ids.device == earlier.device and (earlier == ids[0, :-1]).all(1).any())


class ModelCalls(TopLevelListener):
    def __init__(
        self,
        watch: Watch,
        inference: Inference,
        log: TrainingLog,
        engine: EngineState,
        loaders: Loaders,
        rollouts: Rollouts,
    ) -> None:
        self._watch, self._inference, self._log = watch, inference, log
        self._engine, self._loaders, self._rollouts = engine, loaders, rollouts
        self.on_output: Optional[Callable[[Any, Any], None]] = None  # A model, and its result.
        self.reset()

    def reset(self) -> None:
        self.weight: Any = lambda: None
        self._sizes, self._counter = WeakMap(), BatchCounter()
        self._shape: Any = (0, 0)  # Of the latest token ids.
        self._continuations = 0
        self._earlier_ids: Any = None  # Kept for one call, to be compared with the next.
        self._is_step = False
        self._inputs: Any = None

    def _size(self, module: Any) -> int:
        """Return how many weights a module has, or 1 for a frozen TorchScript model."""
        size = self._sizes.get(module)
        if size is None:
            if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                return 1  # Until this call has given them their shapes.
            size = sum(each.numel() for each in module.parameters())
            size = self._sizes[module] = size or isinstance(module, torch.jit.ScriptModule)
        return int(size)

    def wants(self, module: Any) -> bool:
        if self._inference.has_optimizer and torch.is_grad_enabled():
            return False
        return not self._engine.is_capturing and bool(self._size(module))

    def before(self, module: Any, args: Args) -> None:
        self._watch.spans.adopt_thread()
        if self._inference.has_optimizer:
            self._rollouts.before_training(module, args)
        self._is_step = self._inference.begin_call(id(module), self._size(module))
        if self._is_step:
            self._loaders.settle(is_inference=True)
            self._watch.hooks.attempt_in_detail("batch", self._describe, module, args)

    def _describe(self, module: Any, args: Args) -> None:
        if self._watch.steps.count <= WARM_UP_STEPS:
            self.weight = weakref.ref(next(module.parameters(), module))
            self._watch.note_training_call(takes_batch=True)
        self._count(args)
        self._inputs = args if self._log.is_kept else None

    def _count(self, args: Args) -> None:
        steps, inference = self._watch.steps, self._inference
        ids = [
            n for _, n in leaves_of(args) if n.dim() == 2 and n.dtype in (torch.int64, torch.int32)
        ]
        (rows_before, before), self._shape = self._shape, tuple(ids[0].shape) if ids else (0, 0)
        rows, length = self._shape
        # A next token comes alone beside a cache, or with all before it, or with as many as fit.
        grows = length == before + 1 or length == 1 < before
        continues = rows == rows_before > 0 and (
            grows or (inference.generates and length == before)
        )
        self._continuations = self._continuations + 1 if continues else 0
        earlier, self._earlier_ids = self._earlier_ids, None
        if continues and not inference.generates:
            if length == 1 or (earlier is not None and _extends(ids[0], earlier)):
                inference.generates = True
            elif self._continuations == FEWEST_CONTINUATIONS - 1:
                self._earlier_ids = ids[0]
        if inference.generates and rows:
            steps.fetched, steps.forwarded = Counts(), Counts(0 if continues else rows, rows, rows)
        elif not self._loaders.gave_tensors or not steps.fetched.samples:
            steps.fetched, steps.forwarded = Counts(), self._counter.count_call(args)

    def after(self, module: Any, result: Any) -> None:
        inputs, self._inputs = self._inputs, None
        if inputs is not None and not (self._inference.generates and self._continuations):
            given, made = ([each.detach() for _, each in leaves_of(n)] for n in (inputs, result))
            self._log.keep_outputs(given, made, torch.Tensor.clone)
        if self._is_step:
            if self.on_output is not None:
                self.on_output(module, result)
            self._inference.end_call()
