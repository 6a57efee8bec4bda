"""Fixes that rebind the arguments of the training loader."""

import copy
import functools
from typing import Any, Dict, List, Optional

import torch
from torch.utils.data import BatchSampler, dataloader

from ...fix import ALREADY, Fix
from ..batches import leaves_of
from ..identity import Options

Arguments = Dict[str, Any]


class LoaderFix(Fix):
    # Unless a plan names the training loader, such a fix keeps to those that shuffle.
    changes_batches = False
    changed = False
    reached = False

    def rebind(self, arguments: Arguments) -> bool:
        """Change the arguments of a loader that is being built, and say whether it did."""
        return False

    def after_building(self, loader: Any) -> bool:
        return False

    def holds_for(self, loader: Options) -> Optional[str]:
        raise NotImplementedError

    def obstacle(self) -> Optional[str]:
        loader = self.loop.loaders.training_options()
        if loader is None:
            return "the job does not train from a DataLoader"
        if not self.reached:
            return "the training loader is not the one that was tuned"
        return self.holds_for(loader) or (None if self.changed else ALREADY)


def _set(arguments: Arguments, name: str, value: Any, default: Any) -> bool:
    before, arguments[name] = arguments.get(name) or default, value
    return bool(before != value)


class Workers(LoaderFix):
    def rebind(self, arguments: Arguments) -> bool:
        if self.value == "0":
            for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context"):
                arguments.pop(name, None)
            arguments["timeout"] = 0
        return _set(arguments, "num_workers", int(self.value), 0)

    def holds_for(self, loader: Options) -> Optional[str]:
        if loader.workers == int(self.value):
            return None
        return "the training loader still has %d workers" % loader.workers


class Prefetch(LoaderFix):
    def rebind(self, arguments: Arguments) -> bool:
        has_workers = bool(arguments.get("num_workers"))
        return has_workers and _set(arguments, "prefetch_factor", int(self.value), 2)

    def holds_for(self, loader: Options) -> Optional[str]:
        return None if loader.prefetch == int(self.value) else "the loader has no workers"


class PersistentWorkers(LoaderFix):
    def rebind(self, arguments: Arguments) -> bool:
        has_workers = bool(arguments.get("num_workers"))
        return has_workers and _set(arguments, "persistent_workers", True, False)

    def holds_for(self, loader: Options) -> Optional[str]:
        if not loader.persistent:
            return "the loader has no workers"
        if self.loop.loaders.replaced_training_loader:
            return "the job builds a new loader for each epoch"
        return None


class BatchSize(LoaderFix):
    changes_batches = True

    def rebind(self, arguments: Arguments) -> bool:
        size, sampler = int(self.value), arguments.get("batch_sampler")
        if type(sampler) is BatchSampler and sampler.batch_size != size:
            arguments["batch_sampler"] = copy.copy(sampler)
            arguments["batch_sampler"].batch_size = size
            return True
        if sampler is None and arguments.get("batch_size", 1) is not None:
            return _set(arguments, "batch_size", size, 1)
        return False

    def holds_for(self, loader: Options) -> Optional[str]:
        if loader.batch_size == int(self.value):
            return None
        return "the job forms its batches itself; use --vary on its own flag"


class PinMemory(LoaderFix):
    """Only the loader's own pinned tensors skip the wait: a buffer of the job's may be reused."""

    def install(self) -> None:
        self._latest: List[Any] = []
        self._copied_without_blocking = False
        iterator: Any = dataloader._BaseDataLoaderIter
        fetch = iterator.__next__

        @functools.wraps(fetch)
        def remembering(source: Any) -> Any:
            batch = fetch(source)
            if source._pin_memory:
                self._latest = [tensor for _, tensor in leaves_of(batch)]
            return batch

        if torch.cuda.device_count():
            iterator.__next__ = remembering
            for name in ("to", "cuda"):
                setattr(torch.Tensor, name, self._without_blocking(getattr(torch.Tensor, name)))

    def _without_blocking(self, original: Any) -> Any:
        is_compiling = self.loop.hooks.is_compiling

        @functools.wraps(original)
        def copy_to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            flag_is_free = not kwargs.get("non_blocking") and bool not in map(type, args)
            if not is_compiling() and flag_is_free and any(t is tensor for t in self._latest):
                kwargs["non_blocking"] = self._copied_without_blocking = True
            return original(tensor, *args, **kwargs)

        return copy_to

    def rebind(self, arguments: Arguments) -> bool:
        return _set(arguments, "pin_memory", True, False)

    def holds_for(self, loader: Options) -> Optional[str]:
        self.changed = self.changed or self._copied_without_blocking
        if not self.loop.settings.uses_gpu():
            return "pinning needs a GPU"
        return None if any(t.is_pinned() for t in self._latest) else "no batch arrived pinned"
