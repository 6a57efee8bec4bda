"""Fixes that rebind the arguments of the training loader."""

import copy
import sys
import weakref
from typing import Any, Dict, List, Optional

import torch
from torch.utils.data import BatchSampler, IterableDataset, _utils, dataloader

from ...adapters.pytorch.batches import leaves_of
from ...adapters.pytorch.identity import Options
from ...core.fix import ALREADY, Fix, first_line
from ...core.hooks import came_from_signal_handler
from ...core.transparent import wraps

Arguments = Dict[str, Any]


class LoaderFix(Fix):
    # Unless a plan names the training loader, such a fix keeps to those that shuffle.
    changes_batches = False
    changed = reached = False

    def can_turn(self) -> bool:
        return bool(self.loop.runtime.stand_in.can_run(self.changes_batches))

    def rebind(self, arguments: Arguments) -> bool:
        """Change the arguments of a loader that is being built, and say whether it did."""
        return False

    def after_building(self, loader: Any) -> bool:
        return False

    def holds_for(self, loader: Options) -> Optional[str]:
        raise NotImplementedError

    def obstacle(self) -> Optional[str]:
        loader = self.loop.runtime.loaders.training_options()
        if loader is None:
            return "the job does not train from a DataLoader"
        if not self.reached:
            return "the training loader is not the one that was tuned"
        return self.holds_for(loader) or (None if self.changed else ALREADY)


def _set(arguments: Arguments, name: str, value: Any, default: Any) -> bool:
    before, arguments[name] = arguments.get(name) or default, value
    return bool(before != value)


class Workers(LoaderFix):
    def install(self) -> None:
        self._added: Any = weakref.WeakSet()  # The loaders that had no workers.
        self._had_none = False
        loader: Any = dataloader.DataLoader
        loader._get_iterator = self._with_fallback(loader._get_iterator)

    def rebind(self, arguments: Arguments) -> bool:
        before, wanted = arguments.get("num_workers") or 0, int(self.value)
        self._had_none = not before
        is_untested = self.loop.plan.loader is None and self.loop.plan.trial is None
        if (
            is_untested
            and before < 2 <= wanted
            and isinstance(arguments["dataset"], IterableDataset)
        ):
            self.give_up("each worker might repeat the whole stream; let whyidle tune check")
        if self.gave_up:
            return False
        if not wanted:
            for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context"):
                arguments.pop(name, None)
            arguments["timeout"] = 0
        return _set(arguments, "num_workers", wanted, 0)

    def after_building(self, loader: Any) -> bool:
        if self._had_none and loader.num_workers:
            self._added.add(loader)
        return False

    def _with_fallback(self, get_iterator: Any) -> Any:
        """A dataset that cannot be read in another process shows it by its first batch."""

        @wraps(get_iterator)
        def first_batch_or_no_workers(loader: Any) -> Any:
            if loader not in self._added:
                return get_iterator(loader)
            self._added.discard(loader)
            states = [(g, g.get_state()) for g in (torch.default_generator, loader.generator) if g]
            try:
                return _with_first_batch_ready(get_iterator(loader))
            except Exception as error:
                if came_from_signal_handler(error):
                    raise
                self.give_up("the dataset fails in a worker, with " + first_line(error))
            for generator, state in states:
                generator.set_state(state)
            vars(loader).update(num_workers=0, prefetch_factor=None, persistent_workers=False)
            return get_iterator(loader)

        return first_batch_or_no_workers

    def holds_for(self, loader: Options) -> Optional[str]:
        if loader.workers == int(self.value):
            return None
        return "the training loader still has %d workers" % loader.workers


def _with_first_batch_ready(iterator: Any) -> Any:
    try:
        first = iterator._next_data()
    except StopIteration:
        return iterator
    except Exception:
        iterator._shutdown_workers()
        raise
    alive = weakref.ref(iterator)  # A cycle would keep an abandoned iterator's workers alive.

    def as_it_was() -> Any:
        original: Any = alive()
        del original._next_data, original._reset
        return original

    def hand_over() -> Any:
        as_it_was()
        return first

    iterator._next_data = hand_over
    iterator._reset = lambda *args, **kwargs: as_it_was()._reset(*args, **kwargs)
    return iterator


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
        if self.loop.runtime.loaders.replaced_training_loader:
            return "the job builds a new loader for each epoch"
        return None


class BatchSize(LoaderFix):
    changes_batches = True

    def rebind(self, arguments: Arguments) -> bool:
        size, sampler = int(self.value), arguments.get("batch_sampler")
        dataset = arguments["dataset"]
        drops = arguments.get("drop_last") or getattr(sampler, "drop_last", False)
        drawn = getattr(sampler, "sampler", None) or arguments.get("sampler") or dataset
        if drops and hasattr(drawn, "__len__") and len(drawn) < size:
            self.give_up("the loader would drop its only batch")
            return False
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

        @wraps(fetch)
        def remembering(source: Any) -> Any:
            batch = fetch(source)
            if source._pin_memory and self.is_on:
                self._latest = [tensor for _, tensor in leaves_of(batch)]
            return batch

        if torch.cuda.device_count():
            iterator.__next__ = remembering
            torch.Tensor.pin_memory = _if_pinnable(torch.Tensor.pin_memory)  # type: ignore[method-assign]
            for name in ("to", "cuda"):
                setattr(torch.Tensor, name, self._without_blocking(getattr(torch.Tensor, name)))

    def turn(self, on: bool) -> None:
        super().turn(on)
        self._latest = self._latest if on else []

    def _without_blocking(self, original: Any) -> Any:
        @wraps(original, self.loop.hooks.is_compiling)
        def copy_to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            flag_is_free = not kwargs.get("non_blocking") and bool not in map(type, args)
            if flag_is_free and any(t is tensor for t in self._latest):
                kwargs["non_blocking"] = self._copied_without_blocking = True
            return original(tensor, *args, **kwargs)

        return copy_to

    def rebind(self, arguments: Arguments) -> bool:
        return _set(arguments, "pin_memory", True, False)

    def holds_for(self, loader: Options) -> Optional[str]:
        self.changed = self.changed or self._copied_without_blocking
        if self.loop.runtime.settings.gpu is None:
            return "pinning needs a GPU"
        return None if any(t.is_pinned() for t in self._latest) else "no batch arrived pinned"


def _if_pinnable(pin: Any) -> Any:
    """A batch that is sparse, or on the GPU already, goes through as it is."""

    @wraps(pin)
    def pin_memory(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        by_loader = sys._getframe(2).f_globals.get("__name__") == _utils.pin_memory.__name__
        if by_loader and (tensor.device.type != "cpu" or tensor.layout != torch.strided):
            return tensor
        return pin(tensor, *args, **kwargs)

    return pin_memory
