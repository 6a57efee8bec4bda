"""Fixes that change the options of the training loader."""

import copy
import multiprocessing
from typing import Any, Dict, Optional

from torch.utils.data import BatchSampler, IterableDataset

from ...adapters.pytorch.identity import Options, length_of, start_method
from ...core.fix import ALREADY, Fix
from ...core.heap import available_bytes
from .dataset_guard import READS_WATCHED, DatasetGuard

Attributes = Dict[str, Any]  # Of a DataLoader.
# torch keeps this one behind a property, which checks it against the number of workers.
CONTEXT = "_DataLoader__multiprocessing_context"
WORKER_PATIENCE_S = 60
LEAST_FREE_BYTES, BATCHES_BETWEEN_MEMORY_CHECKS = 256 * 2**20, 64


class LoaderFix(Fix):
    changes_batches = False
    changed = reached = needs_guard = False

    def can_turn(self) -> bool:
        is_online = self.loop.online_trial is not None
        return is_online or bool(self.loop.runtime.stand_in.can_run(self.changes_batches))

    def rebind(self, loader: Attributes) -> bool:
        """Change a copy of a loader's attributes. Return whether any is now different."""
        raise NotImplementedError

    def after_first_step(self) -> None:
        training = self.loop.runtime.loaders.training
        self.stack = training.built_at if training else self.stack
        super().after_first_step()

    def is_ready(self, guard: Optional[DatasetGuard]) -> bool:
        return True

    def check_dataset(self, guard: DatasetGuard, own_workers: int) -> None:
        """Give up if the dataset rules this fix out. The job gave its loader `own_workers`."""

    def holds_for(self, loader: Options) -> Optional[str]:
        raise NotImplementedError

    def obstacle(self) -> Optional[str]:
        loader = self.loop.runtime.loaders.training_options()
        if loader is None:
            return "the job does not train from a DataLoader"
        if not self.reached:
            return "the training loader is not the one that was tuned, or not torch's own"
        return self.holds_for(loader) or (None if self.changed else ALREADY)


def _set(loader: Attributes, name: str, value: Any) -> bool:
    before, loader[name] = loader[name], value
    return bool(before != value)


class _GuardedFix(LoaderFix):
    """The dataset is watched while the fix is on trial, in the blocks without it too."""

    needs_guard = True

    def turn(self, on: bool) -> None:
        super().turn(on)
        self.needs_guard = (self.needs_guard or on) and not self.gave_up

    def release(self) -> None:
        self.needs_guard = False


class Workers(_GuardedFix):
    def rebind(self, loader: Attributes) -> bool:
        before, wanted, plan = loader["num_workers"], int(self.value), self.loop.plan
        streams = isinstance(loader["dataset"], IterableDataset)
        if streams and before < 2 <= wanted and plan.loader is None and plan.trial is None:
            self.give_up("each worker might repeat the whole stream; let whyidle tune check")
            return False
        if not wanted:
            loader.update({CONTEXT: None}, prefetch_factor=None, persistent_workers=False)
            loader["timeout"] = 0
        elif not before:
            loader.update(prefetch_factor=2, in_order=True)
            # A worker that hangs then costs a wait, and not the job. A stream may be slow to begin.
            loader["timeout"] = 0 if streams else WORKER_PATIENCE_S
            # Any other kind of worker runs the script again, and needs the dataset pickled.
            loader[CONTEXT] = (
                None if start_method() == "fork" else multiprocessing.get_context("fork")
            )
        return _set(loader, "num_workers", wanted)

    def is_ready(self, guard: Optional[DatasetGuard]) -> bool:
        is_watched = self.reached or bool(guard and guard.reads > READS_WATCHED)
        return is_watched or self.loop.online_trial is None

    def check_dataset(self, guard: DatasetGuard, own_workers: int) -> None:
        if int(self.value) <= own_workers:
            return
        is_due = self.is_on and not guard.reads % BATCHES_BETWEEN_MEMORY_CHECKS
        if guard.changed_in_epoch and not own_workers:
            self.give_up("the loop changes the dataset during an epoch, which workers never see")
        elif guard.copying_fault and own_workers < 2 and self.loop.online_trial is not None:
            self.give_up(guard.copying_fault + "; let whyidle tune check")
        elif is_due and available_bytes() < LEAST_FREE_BYTES:
            self.give_up("memory is running out")

    def holds_for(self, loader: Options) -> Optional[str]:
        if loader.workers == int(self.value):
            return None
        return "the training loader still has %d workers" % loader.workers


class Prefetch(LoaderFix):
    def rebind(self, loader: Attributes) -> bool:
        return bool(loader["num_workers"]) and _set(loader, "prefetch_factor", int(self.value))

    def holds_for(self, loader: Options) -> Optional[str]:
        return None if loader.prefetch == int(self.value) else "the loader has no workers"


class PersistentWorkers(_GuardedFix):
    def rebind(self, loader: Attributes) -> bool:
        return bool(loader["num_workers"]) and _set(loader, "persistent_workers", True)

    def check_dataset(self, guard: DatasetGuard, own_workers: int) -> None:
        if guard.changed_at_all:
            self.give_up("the loop changes the dataset, which persistent workers never see")
        elif guard.is_iterated_twice:
            self.give_up("the job iterates its loader again in the middle of an epoch")

    def holds_for(self, loader: Options) -> Optional[str]:
        if not loader.persistent:
            return "the loader has no workers"
        if self.loop.runtime.loaders.replaced_training_loader:
            return "the job builds a new loader for each epoch"
        return None


class PinMemory(LoaderFix):
    def rebind(self, loader: Attributes) -> bool:
        return _set(loader, "pin_memory", True)

    def holds_for(self, loader: Options) -> Optional[str]:
        return "pinning needs a GPU" if self.loop.runtime.settings.gpu is None else None


class BatchSize(LoaderFix):
    changes_batches = True

    def rebind(self, loader: Attributes) -> bool:
        size, batches = int(self.value), loader["batch_sampler"]
        if type(batches) is not BatchSampler or batches.batch_size == size:
            return False
        examples = length_of(batches.sampler) or length_of(loader["dataset"]) or size
        if batches.drop_last and examples < size:
            self.give_up("the loader would drop its only batch")
            return False
        loader["batch_sampler"] = copy.copy(batches)
        loader["batch_sampler"].batch_size = size
        loader["batch_size"] = loader["batch_size"] and size
        return True

    def holds_for(self, loader: Options) -> Optional[str]:
        if loader.batch_size == int(self.value):
            return None
        return "the job forms its batches itself; use --vary on its own flag"
