"""Lets a DataLoader's iterator go on with its epoch under other options, and miss no batch."""

import contextlib
import itertools
import warnings
import zlib
from collections import deque
from typing import Any, Deque

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader

from ...core import patches
from ...core.transparent import wraps
from ...core.weak import WeakMap

IN_PROCESS: Any = dataloader._SingleProcessDataLoaderIter
WITH_WORKERS: Any = dataloader._MultiProcessingDataLoaderIter
ANY_ITERATOR: Any = dataloader._BaseDataLoaderIter
STATE = "_whyidle_epoch"  # An attribute of an iterator, which torch lets no one pickle.


def copy_of(loader: Any, **changes: Any) -> Any:
    twin = object.__new__(DataLoader)
    vars(twin).update(vars(loader), _iterator=None, **changes)
    return twin


def can_restart(iterator: Any) -> bool:
    return type(iterator) in (IN_PROCESS, WITH_WORKERS) and getattr(iterator, "_in_order", True)


def is_over(iterator: Any) -> bool:
    """Whether an iterator with workers has no batch left to give."""
    return not getattr(iterator, "_task_info", None)


def _stop_workers(iterator: Any) -> None:
    with contextlib.suppress(AttributeError):  # It has none, or failed to start them.
        iterator._shutdown_workers()


def outlive_workers(iterator: Any) -> None:
    """torch raises at whatever line the job is on when a worker dies. Make the next fetch raise."""
    if getattr(iterator, "_worker_pids_set", False):
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


class Epochs:
    """Keeps, for each iterator, the indices that it has drawn and not yet given as a batch."""

    def __init__(self) -> None:
        self._undelivered = WeakMap()
        next_index, reset = ANY_ITERATOR._next_index, ANY_ITERATOR._reset

        @wraps(next_index)
        def noting(iterator: Any) -> Any:
            indices = next_index(iterator)
            self._of(iterator).append(indices)
            return indices

        @wraps(reset)
        def forgetting(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            (self._undelivered.get(iterator) or []).clear()
            return reset(iterator, *args, **kwargs)

        patches.replace(ANY_ITERATOR, "_next_index", noting)
        patches.replace(ANY_ITERATOR, "_reset", forgetting)

    def _of(self, iterator: Any) -> Deque[Any]:
        if self._undelivered.get(iterator) is None:
            self._undelivered[iterator] = deque()
        return self._undelivered.get(iterator)  # type: ignore[no-any-return]

    def note_delivery(self, iterator: Any) -> None:
        with contextlib.suppress(IndexError):
            self._of(iterator).popleft()

    def restart(self, iterator: Any, loader: Any) -> None:
        """Make the iterator one of `loader`'s, in place, since the job holds it."""
        kept = {name: vars(iterator)[name] for name in ("_index_sampler", "_num_yielded", STATE)}
        rest = itertools.chain(list(self._of(iterator)), iterator._sampler_iter)
        # New workers must not repeat the old ones' draws, nor take a seed from the job's generator.
        seed = zlib.crc32(repr((iterator._base_seed, iterator._num_yielded)).encode())
        drawn_by = "sampler" if loader.batch_sampler is None else "batch_sampler"
        options = {drawn_by: rest, "generator": torch.Generator().manual_seed(seed)}
        loader = copy_of(loader, persistent_workers=False, **options)
        _stop_workers(iterator)
        self._of(iterator).clear()
        vars(iterator).clear()
        iterator.__class__ = WITH_WORKERS if loader.num_workers else IN_PROCESS
        try:
            with warnings.catch_warnings():  # The job has had them when its epoch began.
                warnings.simplefilter("ignore")
                iterator.__init__(loader)
        finally:
            vars(iterator).update(kept)
        if isinstance(loader.dataset, IterableDataset):  # A stream can only be read from its start.
            for _ in range(kept["_num_yielded"]):
                iterator._next_data()
