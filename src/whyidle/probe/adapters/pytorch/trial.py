"""What a trial keeps of a PyTorch job: its losses, its batches and a look at its weights."""

from typing import Any, Dict

import torch

from ...core.digest import digest
from ...core.hooks import Args
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ...fixes.pytorch.batch_source import BatchSource
from ...fixes.pytorch.roots import Roots
from ...plan import SEED, Block
from .blocks import BlockHooks
from .reads import Reads
from .rewinding import Rewinding
from .runtime import PyTorch
from .snapshot import local

VALUES_COMPARED = 4096


class TrialHooks(BlockHooks):
    def __init__(
        self, watch: Watch, log: TrainingLog, runtime: PyTorch, roots: Roots, source: BatchSource
    ) -> None:
        super().__init__(runtime.loaders, source, watch.steps)
        self._log, self._updates, self._profiler = log, runtime.updates, runtime.profiler
        self._rewinding = Rewinding(watch.steps, runtime.updates, runtime.settings, roots)
        self._replays = False
        self._unscaled: Any = None
        self._first_weights: Any = None
        torch.manual_seed(SEED)
        runtime.updates.on_loss = self._keep_loss
        runtime.updates.on_update = self._rewinding.before_update
        runtime.loaders.on_batch = self._keep_batch
        source.around_fetch = self._rewinding.around_fetch
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        watch.hooks.patch("loss", scaler, "scale", self._before_scaling)
        watch.hooks.attempt("data", Reads(watch, log).install)

    def _before_scaling(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._unscaled = args[1] if len(args) > 1 and self._log.is_kept else None

    def _keep_loss(self, outputs: Any) -> None:
        loss, self._unscaled = outputs if self._unscaled is None else self._unscaled, None
        loss = loss[0] if isinstance(loss, (tuple, list)) else loss
        if isinstance(loss, torch.Tensor):
            self._rewinding.note_loss(loss)
            if self._log.is_kept and loss.numel() == 1:
                self._log.keep_loss(local(loss).clone())

    def _keep_batch(self, batch: Any) -> None:
        if self._log.is_kept and self._source.is_stepping():
            self._log.keep_batch(batch)

    def _note_weights(self) -> None:
        weight = self._updates.weight()
        self._first_weights = None if weight is None else _some_of(weight).clone()

    def begin_block(self, block: Block) -> None:
        super().begin_block(block)
        self._replays = bool(block.replay)
        self._rewinding.begin_block(block)

    def after_call(self) -> None:
        if self._steps.count == 1:
            self._note_weights()
        self._rewinding.after_call()

    def begin_timed_steps(self) -> None:
        super().begin_timed_steps()
        self._rewinding.is_settling = False
        if self._replays:
            self._note_weights()

    def block_facts(self) -> Dict[str, Any]:
        return {**super().block_facts(), "profiler_lingers": self._profiler.lingers}

    def checked_facts(self) -> Dict[str, Any]:
        updates, rewinding = self._updates, self._rewinding
        facts: Dict[str, Any] = {}
        if self._replays:
            facts.update(rewound=rewinding.is_exact, draws=rewinding.drew)
        if updates.weights():  # Replicas that agree have the same checksum.
            facts["weights_checksum"] = digest([_some_of(w).cpu() for w in updates.weights()])
        if updates.weight() is not None and self._first_weights is not None:
            facts["weights_moved"] = not _some_of(updates.weight()).equal(self._first_weights)
        return facts


def _some_of(weight: Any) -> Any:
    values = local(weight).reshape(-1)
    return values[:: len(values) // VALUES_COMPARED | 1]
