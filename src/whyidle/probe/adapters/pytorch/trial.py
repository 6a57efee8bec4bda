"""What a trial keeps of a PyTorch job: its losses, its batches and a look at its weights."""

import weakref
from typing import Any, Dict, List

import torch

from ...core.digest import digest
from ...core.hooks import Args
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ...fixes.pytorch.batch_source import BatchSource
from ...fixes.pytorch.roots import Roots
from ...plan import SEED, Block
from .blocks import BlockHooks
from .fingerprinting import Fingerprinting
from .loaders import KnownLoader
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
        self._replays, self._checks_data = False, True
        self._unscaled: Any = None
        self._first_weights: Any = None
        self._rate_of: Any = weakref.WeakKeyDictionary()  # Each optimizer's, over its groups.
        self._rates: List[float] = []
        self._schedulers: Any = weakref.WeakSet()
        self._prints = (
            Fingerprinting(log.prints, runtime, watch.hooks) if log.prints.is_kept else None
        )
        torch.manual_seed(SEED)
        runtime.updates.on_loss = self._keep_loss
        runtime.updates.on_update = self._before_update
        runtime.loaders.on_batch = self._keep_batch
        source.around_fetch = self._rewinding.around_fetch
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        watch.hooks.patch("loss", scaler, "scale", self._before_scaling)
        watch.hooks.attempt("data", Reads(watch, log).install)
        scheduler = torch.optim.lr_scheduler.LambdaLR.__base__  # Its name changed in torch 2.0.
        watch.hooks.patch("scheduler", scheduler, "__init__", self._before_scheduler)

    def _before_scheduler(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._schedulers.add(args[0])

    def _before_update(self, optimizer: Any) -> None:
        self._rewinding.before_update(optimizer)
        if self._prints:
            self._prints.before_update(optimizer)
        if self._log.is_kept:
            rates = [group.get("lr") for group in optimizer.param_groups]
            self._rate_of[optimizer] = sum(each for each in rates if isinstance(each, (int, float)))

    def _before_scaling(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._unscaled = args[1] if len(args) > 1 and self._log.is_kept else None

    def _keep_loss(self, outputs: Any) -> None:
        loss, self._unscaled = outputs if self._unscaled is None else self._unscaled, None
        loss = loss[0] if isinstance(loss, (tuple, list)) else loss
        if isinstance(loss, torch.Tensor):
            self._rewinding.note_loss(loss)
            if self._log.is_kept and loss.numel() == 1:
                self._log.keep_loss(local(loss).clone())

    def _keep_batch(self, batch: Any, loader: KnownLoader) -> None:
        if self._prints:
            self._prints.note_batch(batch, loader)
        if self._log.is_kept and self._checks_data and self._source.is_stepping():
            self._log.keep_batch(batch)

    def _note_weights(self) -> None:
        weight = self._updates.weight()
        self._first_weights = None if weight is None else _some_of(weight).clone()

    def begin_block(self, block: Block) -> None:
        super().begin_block(block)
        self._replays, self._rates = bool(block.replay), []
        self._checks_data = not block.held_examples
        self._rewinding.begin_block(block)

    def before_step_ends(self) -> None:
        if self._prints:
            self._prints.end_call()

    def after_call(self) -> None:
        if self._steps.count == 1:
            self._note_weights()
        if self._log.is_kept and self._rate_of:
            self._rates.append(sum(self._rate_of.values()))
        self._rewinding.after_call()

    def begin_timed_steps(self) -> None:
        super().begin_timed_steps()
        self._rewinding.is_settling = False
        if self._replays:
            self._note_weights()

    def block_facts(self) -> Dict[str, Any]:
        stepped = [getattr(each, "last_epoch", 0) for each in self._schedulers]
        return {
            **super().block_facts(),
            "profiler_lingers": self._profiler.lingers,
            "scheduler_steps": int(max(stepped, default=0)),
        }

    def checked_facts(self) -> Dict[str, Any]:
        updates, rewinding = self._updates, self._rewinding
        facts: Dict[str, Any] = {"rates": self._rates, "is_set_aside": self._source.gives_held}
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
