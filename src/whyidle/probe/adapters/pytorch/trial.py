"""What a trial keeps of a PyTorch job: its losses, its batches and a look at its weights."""

import contextlib
from typing import Any, Dict, NamedTuple

import torch
from torch.utils.data import dataloader

from ...core.digest import digest
from ...core.hooks import RAISED, Args
from ...core.runtime import Trainer
from ...plan import SEED
from .reads import Reads
from .rewinding import Rewinding
from .snapshot import local

VALUES_COMPARED = 4096


class Stock(NamedTuple):
    iterator: int
    taken: int
    owed: int  # By the workers. A rise means that batches built earlier were used up.


class TrialHooks(Trainer):
    def __init__(self, loop: Any, runtime: Any) -> None:
        self._rewinding = Rewinding(loop, runtime)
        self._trial = loop.trial
        self._watch = loop.watch
        self._passes = 1
        self._runtime = runtime
        self._unscaled: Any = None
        self._first_weights: Any = None
        self._stock_at_start = Stock(0, 0, 0)
        self._dataset_states: Dict[int, int] = {}
        torch.manual_seed(SEED)
        runtime.updates.on_loss = self._keep_loss
        runtime.updates.on_update = self._rewinding.before_update
        runtime.stand_in.around_fetch = self._rewinding.around_fetch
        runtime.stand_in.on_epoch_end = self._note_dataset
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        loop.hooks.patch("loss", scaler, "scale", self._before_scaling)
        Reads(loop.watch, loop.hooks, self._trial.log).install()
        runtime.loaders.on_batch = self._keep_batch
        loop.hooks.patch("data", dataloader.DataLoader, "__iter__", self._before_epoch)

    def _before_scaling(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._unscaled = args[1] if len(args) > 1 and self._trial.log.is_kept else None

    def _keep_loss(self, outputs: Any) -> None:
        loss, self._unscaled = outputs if self._unscaled is None else self._unscaled, None
        loss = loss[0] if isinstance(loss, (tuple, list)) else loss
        if isinstance(loss, torch.Tensor):
            self._rewinding.note_loss(loss)
            if self._trial.log.is_kept and loss.numel() == 1:
                self._trial.log.keep_loss(local(loss).clone())

    def _keep_batch(self, batch: Any) -> None:
        if batch is not RAISED and self._runtime.is_stepping():
            self._trial.log.keep_batch(batch)

    def _note_dataset(self, dataset: Any, collate: Any) -> None:
        self._dataset_states[id(dataset)] = digest((dataset, collate))

    def _before_epoch(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        """Read in this process, a dataset may change by itself within an epoch."""
        loader, stand_in = args[0], self._runtime.stand_in
        if stand_in.owns(loader) or not (loader.num_workers or stand_in.is_running):
            return
        before = self._dataset_states.get(id(loader.dataset))
        self._note_dataset(loader.dataset, loader.collate_fn)
        if before not in (None, self._dataset_states[id(loader.dataset)]):
            self._runtime.loaders.dataset_changes = True

    def _note_weights(self) -> None:
        weight = self._runtime.updates.weight()
        self._first_weights = None if weight is None else _some_of(weight).clone()

    def begin_block(self) -> None:
        self._runtime.stand_in.begin_block(self._trial.block)
        self._rewinding.begin_block(self._trial.block)

    def after_call(self) -> None:
        if self._watch.steps == 1:
            self._note_weights()
        self._rewinding.after_call()

    def begin_timed_steps(self) -> None:
        self._passes = self._watch.last_step.backward_passes
        self._stock_at_start = self._stock()
        if self._trial.block["replay"]:
            self._note_weights()

    def block_facts(self) -> Dict[str, Any]:
        loaders, stand_in = self._runtime.loaders, self._runtime.stand_in
        options = loaders.training_options()
        before, now = self._stock_at_start, self._stock()
        is_one_epoch = now.iterator == before.iterator and now.taken > before.taken
        facts = {
            "drained_batches": now.owed - before.owed if is_one_epoch else 0,
            "batches_per_step": max(self._passes, 1),
            "restart_ns": loaders.restart_ns,
            "dataset_changes": loaders.dataset_changes,
            "profiler_lingers": self._runtime.profiler.lingers,
            **stand_in.block_facts(),
        }
        if options:
            seen = loaders.training.epoch_batches or None
            facts["loader"] = {**options._asdict(), "epoch_batches": options.epoch_batches or seen}
        return facts

    def checked_facts(self) -> Dict[str, Any]:
        updates, rewinding = self._runtime.updates, self._rewinding
        facts: Dict[str, Any] = {}
        if self._trial.block["replay"]:
            facts.update(rewound=rewinding.is_exact, draws=rewinding.drew)
        if updates.weights():  # Replicas that agree have the same checksum.
            facts["weights_checksum"] = digest([_some_of(w).cpu() for w in updates.weights()])
        if updates.weight() is not None and self._first_weights is not None:
            facts["weights_moved"] = not _some_of(updates.weight()).equal(self._first_weights)
        return facts

    def _stock(self) -> Stock:
        iterator = self._runtime.stand_in.iterator
        iterator = self._runtime.loaders.training_iterator() if iterator is None else iterator
        with contextlib.suppress(AttributeError, NotImplementedError):
            late = iterator._tasks_outstanding - iterator._data_queue.qsize()
            return Stock(id(iterator), iterator._rcvd_idx, late)
        return Stock(0, 0, 0)


def _some_of(weight: Any) -> Any:
    values = local(weight).reshape(-1)
    return values[:: len(values) // VALUES_COMPARED | 1]
