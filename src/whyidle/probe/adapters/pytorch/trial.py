"""What a trial keeps of a PyTorch job: its losses, its batches and a look at its weights."""

import contextlib
from typing import Any, Dict, Optional

import torch
from torch.utils.data import dataloader

from ...core.digest import digest
from ...core.hooks import RAISED, Args
from ...plan import SEED
from .reads import Reads

VALUES_COMPARED = 4096


class TrialHooks:
    def __init__(self, loop: Any, runtime: Any) -> None:
        self._trial = loop.trial
        self._runtime = runtime
        self._unscaled: Any = None
        self._first_weights: Any = None
        self._late_at_start = 0
        self._dataset_states: Dict[int, int] = {}
        torch.manual_seed(SEED)
        runtime.updates.on_loss = self._keep_loss
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        loop.hooks.patch("loss", scaler, "scale", self._before_scaling)
        if self._trial.checks_data:
            Reads(loop.watch, loop.hooks).install()
            iterator = dataloader._BaseDataLoaderIter
            loop.hooks.patch("data", iterator, "__next__", self._before_fetch, self._after_fetch)
            loop.hooks.patch("data", dataloader.DataLoader, "__iter__", self._before_epoch)

    def _before_scaling(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._unscaled = args[1] if len(args) > 1 else None

    def _keep_loss(self, outputs: Any) -> None:
        loss, self._unscaled = outputs if self._unscaled is None else self._unscaled, None
        loss = loss[0] if isinstance(loss, (tuple, list)) else loss
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._trial.keep_loss(_local(loss).clone())

    def _before_fetch(self, _args: Args, _kwargs: Dict[str, Any]) -> Optional[bool]:
        return torch.is_grad_enabled() or None

    def _after_fetch(self, _token: bool, batch: Any) -> None:
        if batch is not RAISED:
            self._trial.keep_batch(batch)

    def _before_epoch(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        loader = args[0]
        if loader.num_workers:
            state = digest((loader.dataset, loader.collate_fn))
            if self._dataset_states.setdefault(id(loader), state) != state:
                self._trial.facts["dataset_changes"] = True

    def note_weights(self) -> None:
        weight = self._runtime.updates.weight()
        self._first_weights = None if weight is None else _some_of(weight).clone()

    def begin(self) -> None:
        options = self._runtime.loaders.training_options()
        self._trial.facts["loader"] = options._asdict() if options else None
        self._late_at_start = self._late_batches()

    def facts(self, stopped: bool) -> Dict[str, Any]:
        updates, gpu = self._runtime.updates, self._runtime.settings.gpu
        facts = {"drained_batches": self._late_batches() - self._late_at_start if stopped else 0}
        if gpu is not None:
            facts["peak_bytes"] = torch.cuda.max_memory_allocated(gpu)
        if updates.weights():  # Replicas that agree have the same checksum.
            facts["weights_checksum"] = digest([_some_of(w).cpu() for w in updates.weights()])
        if updates.weight() is not None and self._first_weights is not None:
            facts["weights_moved"] = not torch.equal(
                _some_of(updates.weight()), self._first_weights
            )
        return facts

    def _late_batches(self) -> int:
        """Those asked of the workers and not yet built. A rise means that a stock was used up."""
        iterator = self._runtime.loaders.training_iterator()
        with contextlib.suppress(AttributeError, NotImplementedError):
            return int(iterator._tasks_outstanding - iterator._data_queue.qsize())
        return 0


def _local(tensor: Any) -> Any:
    """Reading a sharded tensor whole would run a collective that the other ranks do not."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _some_of(weight: Any) -> Any:
    values = _local(weight).reshape(-1)
    return values[:: len(values) // VALUES_COMPARED | 1]
