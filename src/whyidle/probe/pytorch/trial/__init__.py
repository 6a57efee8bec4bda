"""Makes the job one trial: seeded, timed over a set stretch of steps, and then stopped."""

import contextlib
from typing import Any, Dict, List, Optional

import torch
from torch.utils.data import dataloader

from ...digest import digest
from ...hooks import RAISED, Args
from ...plan import SEED
from ...stop import stop_job
from ...stretch import Stretch
from .data import MOST_BATCHES, Reads
from .losses import Losses, checksum


class Trial:
    def __init__(self, loop: Any, terms: Dict[str, Any]) -> None:
        self.losses = Losses()
        self.diagnoses: bool = terms["diagnose"]
        self._loop = loop
        self._terms = terms
        self._stretch = Stretch(loop.watch, terms)
        self._late_at_start = self._ended_at_step = 0
        self._loader: Optional[Dict[str, Any]] = None
        self._batches: List[int] = []
        self._dataset_states: Dict[int, int] = {}
        self._dataset_changes = False
        self._events: List[Any] = []
        self._gpu: Optional[int] = None

    def install(self) -> None:
        hooks = self._loop.hooks
        torch.manual_seed(SEED)
        self.losses.install(hooks)
        if self._terms["check_data"]:
            Reads(self._loop.watch, hooks).install()
            iterator = dataloader._BaseDataLoaderIter
            hooks.patch("data", iterator, "__next__", self._before_fetch, self._after_fetch)
            hooks.patch("data", dataloader.DataLoader, "__iter__", self._before_epoch)

    def _before_fetch(self, _args: Args, _kwargs: Dict[str, Any]) -> Optional[bool]:
        return (torch.is_grad_enabled() and len(self._batches) < MOST_BATCHES) or None

    def _after_fetch(self, _token: bool, batch: Any) -> None:
        if batch is not RAISED:
            self._batches.append(digest(batch))

    def _before_epoch(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        loader = args[0]
        if loader.num_workers:
            state = digest((loader.dataset, loader.collate_fn))
            self._dataset_changes |= self._dataset_states.setdefault(id(loader), state) != state

    def after_step(self) -> None:
        watch = self._loop.watch
        if watch.steps == 1:
            self.losses.note_weights(self._loop.updates.weight())
        if self._stretch.is_due():
            self._begin()
        elif self._stretch.begun:
            if self._events:
                self._events[1].record(torch.cuda.current_stream(self._gpu))
            if self._stretch.is_over():
                self._loop.settle_device()
                self.end(stopped=True)
                stop_job(watch.journal)

    def _begin(self) -> None:
        options = self._loop.loaders.training_options()
        self._loader = options._asdict() if options else None
        self._loop.fixes.read_back()
        self._gpu = self._loop.settings.gpu()
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
            # The last step is not known in advance, so each one leaves a mark in the GPU's queue.
            self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]  # type: ignore[no-untyped-call]
            for event in self._events:
                event.record(torch.cuda.current_stream(self._gpu))
        self._late_at_start = self._late_batches()
        self._stretch.begin()

    def end(self, stopped: bool) -> None:
        if self._ended_at_step == self._loop.watch.steps:
            return
        self._ended_at_step = self._loop.watch.steps
        watch, weight = self._loop.watch, self._loop.updates.weight()
        facts: Dict[str, Any] = {
            "drained_batches": self._late_batches() - self._late_at_start if stopped else 0,
            **self._stretch.facts(),
            "loader": self._loader,
            "batches": self._batches,
            "dataset_changes": self._dataset_changes,
        }
        if self._events:
            torch.cuda.synchronize(self._gpu)
            facts["device_ns"] = int(self._events[0].elapsed_time(self._events[1]) * 1e6)
            facts["peak_bytes"] = torch.cuda.max_memory_allocated(self._gpu)
        facts["losses"] = self.losses.by_step(watch.steps)
        facts["weights_moved"] = self.losses.weights_moved(weight)
        facts["weights_checksum"] = checksum(self._loop.updates.weights())
        if stopped:  # Otherwise the job has let go of its loader and its model by now.
            self._loop.fixes.read_back()
        watch.journal.write("trial", facts)

    def _late_batches(self) -> int:
        """Those asked of the workers and not yet built. A rise means that a stock was used up."""
        iterator = self._loop.loaders.training_iterator()
        with contextlib.suppress(AttributeError, NotImplementedError):
            return int(iterator._tasks_outstanding - iterator._data_queue.qsize())
        return 0
