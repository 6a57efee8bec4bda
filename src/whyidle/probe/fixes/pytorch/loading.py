"""Fixes that change the options of the training loader. The batch source puts them in force."""

import copy
import multiprocessing
from typing import Any, Optional, Sequence

from torch.utils.data import BatchSampler, IterableDataset

from ...adapters.pytorch.identity import Options, length_of, start_method
from ...core.fix import ALREADY, Fix
from ...core.heap import available_bytes
from .dataset_guard import READS_WATCHED, DatasetGuard
from .epochs import set_option
from .job import TorchJob

LABEL = "loader fixes"
WORKER_PATIENCE_S = 60
LEAST_FREE_BYTES, BATCHES_BETWEEN_MEMORY_CHECKS = 256 * 2**20, 64


class LoaderFix(Fix[TorchJob]):
    waits_for_first_step = False
    changes_batches = False
    must_go_at_once = True  # When it gives up. Otherwise the epoch in progress may keep it.
    changed = reached = needs_guard = False

    def can_switch(self) -> bool:
        known = self.job.loaders.training
        if not (known and known.options and known.options.identity):
            return False
        if known.streams and not self.job.plan.is_sandboxed:
            return False
        # Only the trainer that shares the batches out among ranks knows how.
        return bool(known.position) and not (self.changes_batches and known.is_shared_out)

    def change(self, loader: Any) -> bool:
        """Set options of a copy of the loader. Return whether any is now different."""
        raise NotImplementedError

    def suits_validation(self, loader: Any) -> bool:
        """Whether the fix is also for this loader, which the job does not train from."""
        return False

    def is_ready(self, guard: Optional[DatasetGuard]) -> bool:
        """Whether the dataset has been watched for long enough."""
        return True

    def check_dataset(self, guard: DatasetGuard, own_workers: int) -> None:
        """Give up if the dataset rules this fix out. The job gave its loader `own_workers`."""

    def holds_for(self, loader: Options) -> Optional[str]:
        """Return why the training loader's options do not show this fix, or None if they do."""
        raise NotImplementedError

    def obstacle(self) -> Optional[str]:
        loader = self.job.loaders.training_options()
        if LABEL in self.watch.hooks.failed:
            return "it does not fit this version of torch"
        if loader is None:
            return "the job does not train from a DataLoader"
        if not self.reached or loader.identity is None:
            return "the training loader is not the one that was tuned, or not torch's own"
        return self.holds_for(loader) or (None if self.changed else ALREADY)

    def line(self) -> int:
        training = self.job.loaders.training
        return training.built_at if training else self.stack


def with_fixes(loader: Any, fixes: Sequence[LoaderFix]) -> Any:
    """Make these fixes on a copy of a loader, and return it."""
    for fix in fixes:
        fix.reached = True
        fix.changed |= bool(fix.watch.hooks.attempt(fix.name, fix.change, loader))
    return loader


class _GuardedFix(LoaderFix):
    """A fix whose dataset is watched for changes, on trial in the blocks without it too."""

    def apply(self) -> None:
        self.needs_guard = True

    def release(self) -> None:
        self.needs_guard = False

    def give_up(self, reason: str) -> None:
        self.release()
        super().give_up(reason)


class Workers(_GuardedFix):
    def change(self, loader: Any) -> bool:
        before, wanted, plan = loader.num_workers, int(self.value), self.job.plan
        streams = isinstance(loader.dataset, IterableDataset)
        if streams and before < 2 <= wanted and plan.loader is None and not plan.is_sandboxed:
            self.give_up("each worker might repeat the whole stream; let whyidle tune check")
            return False
        loader.num_workers = wanted
        if not wanted:
            loader.multiprocessing_context = loader.prefetch_factor = None
            loader.timeout = 0
            set_option(loader, "persistent_workers", False)
        elif not before:
            loader.prefetch_factor = 2
            # A worker that hangs then costs a wait, and not the job. A stream may be slow to begin.
            loader.timeout = 0 if streams else WORKER_PATIENCE_S
            # Any other kind of worker runs the script again, and needs the dataset pickled.
            if start_method() != "fork":
                loader.multiprocessing_context = multiprocessing.get_context("fork")
        return bool(before != wanted)

    def suits_validation(self, loader: Any) -> bool:
        return bool(int(self.value) > loader.num_workers)

    def is_ready(self, guard: Optional[DatasetGuard]) -> bool:
        is_watched = self.reached or bool(guard and guard.reads > READS_WATCHED)
        return is_watched or self.job.plan.online is None

    def check_dataset(self, guard: DatasetGuard, own_workers: int) -> None:
        if int(self.value) <= own_workers:
            return
        is_due = self.is_on and not guard.reads % BATCHES_BETWEEN_MEMORY_CHECKS
        if guard.changed_in_epoch and not own_workers:
            self.give_up("the loop changes the dataset during an epoch, which workers never see")
        elif guard.copying_fault and own_workers < 2 and self.job.plan.online is not None:
            self.give_up(guard.copying_fault + "; let whyidle tune check")
        elif is_due and available_bytes() < LEAST_FREE_BYTES:
            self.give_up("memory is running out")

    def holds_for(self, loader: Options) -> Optional[str]:
        if loader.workers == int(self.value):
            return None
        return "the training loader still has %d workers" % loader.workers


class Prefetch(LoaderFix):
    def change(self, loader: Any) -> bool:
        return bool(loader.num_workers) and set_option(loader, "prefetch_factor", int(self.value))

    def holds_for(self, loader: Options) -> Optional[str]:
        return None if loader.prefetch == int(self.value) else "the loader has no workers"


class PersistentWorkers(_GuardedFix):
    must_go_at_once = False  # New workers would see a change earlier than the plain job's do.

    def change(self, loader: Any) -> bool:
        return bool(loader.num_workers) and set_option(loader, "persistent_workers", True)

    def check_dataset(self, guard: DatasetGuard, own_workers: int) -> None:
        if guard.changed_at_all:
            self.give_up("the loop changes the dataset, which persistent workers never see")
        elif guard.is_iterated_twice:
            self.give_up("the job iterates its loader again in the middle of an epoch")

    def holds_for(self, loader: Options) -> Optional[str]:
        if not loader.persistent:
            return "the loader has no workers"
        if self.job.loaders.replaced_training_loader:
            return "the job builds a new loader for each epoch"
        return None


class PinMemory(LoaderFix):
    def change(self, loader: Any) -> bool:
        return set_option(loader, "pin_memory", True)

    def holds_for(self, loader: Options) -> Optional[str]:
        return "pinning needs a GPU" if self.job.settings.gpu is None else None


class BatchSize(LoaderFix):
    changes_batches = True

    def change(self, loader: Any) -> bool:
        size, batches = int(self.value), loader.batch_sampler
        if type(batches) is not BatchSampler or batches.batch_size == size:
            return False
        examples = length_of(batches.sampler) or length_of(loader.dataset) or size
        if batches.drop_last and examples < size:
            self.give_up("the loader would drop its only batch")
            return False
        set_option(loader, "batch_sampler", copy.copy(batches))
        loader.batch_sampler.batch_size = size
        set_option(loader, "batch_size", loader.batch_size and size)
        return True

    def holds_for(self, loader: Options) -> Optional[str]:
        if loader.batch_size == int(self.value):
            return None
        return "the job forms its batches itself; use --vary on its own flag"
