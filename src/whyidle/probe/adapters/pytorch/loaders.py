"""Times DataLoaders, and tells training's fetches from evaluation's by what follows them."""

import functools
import inspect
from collections import deque
from typing import Any, Callable, Deque, Dict, List, Optional, Tuple

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import worker

from ...core import records
from ...core.clock import now_ns
from ...core.hooks import RAISED, Args
from ...core.imports import after_import
from ...core.stacks import NO_STACK
from ...core.watch import PROFILED, TRACED, Counts, Entered
from ...core.weak import WeakMap
from .batches import BatchCounter, bytes_of
from .compiler import is_dynamo_compiling
from .identity import start_method
from .workers import watch_workers

MOST_REMEMBERED = 64
NOBODY = 0
STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


class _Loader:
    """What we know of one DataLoader, kept off the object so that it is never pickled."""

    def __init__(self, loader: Any, built_at: int, options: Any, arguments: Any) -> None:
        self.read(loader, options)
        self.arguments = arguments  # For trials: the loader may be gone before its epoch is.
        self.built_at = built_at
        self.kind = type(loader)
        self.streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.counter = BatchCounter()
        self.trains = False
        self.epoch_batches = 0  # Known once an epoch has ended.
        self.position = 0
        self.iterator = NOBODY  # Its id, once the training thread has had a batch from it.
        self.used_at = NO_STACK
        self.batch_bytes = 0

    def read(self, loader: Any, options: Any) -> None:
        """Of the loader itself, or of one that stands in for it."""
        self.options = options
        self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.workers, self.pins = loader.num_workers, bool(loader.pin_memory)
        self.stacks_samples = loader.batch_sampler is not None
        self.persistent = getattr(loader, "persistent_workers", False)
        self.queue_depth = self.workers * (getattr(loader, "prefetch_factor", None) or 2)

    def describe(self) -> Dict[str, Any]:
        parameters = inspect.signature(self.kind).parameters.values()
        return {
            "workers": self.workers,
            "persistent": self.persistent,
            "streams": self.streams,
            "workers_settable": any(
                each.name == "num_workers" or each.kind == each.VAR_KEYWORD for each in parameters
            ),
            "start_method": start_method(),
            "pins": self.pins,
            "stacks_samples": self.stacks_samples,
            "batch_size": self.batch_size,
            "built_at": self.built_at,
            "used_at": self.used_at,
        }


class _Fetches:
    """Fetches from one loader whose purpose is not known yet."""

    def __init__(self, entered: Entered) -> None:
        self.entered = entered
        self.end_ns = entered[0]
        self.own_ns = 0
        self.batches = 0
        self.restart_ns = 0
        self.counts = Counts()


class Loaders:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._watch = loop.watch
        self._hooks = loop.hooks
        self.read_options: Callable[[Any], Any] = lambda loader: None
        self.read_arguments: Callable[[Any], Any] = lambda loader: None
        self.on_batch: Callable[[Any], None] = lambda batch: None
        self.reset()

    def reset(self) -> None:
        self.pending: Dict[Tuple[_Loader, bool], _Fetches] = {}
        self.gave_tensors = False
        self.training: Optional[_Loader] = None
        self.replaced_training_loader = False
        self.restart_ns = 0  # What the latest start of an epoch's workers took.
        self._built_at: Dict[int, int] = {}
        self._known = WeakMap()  # Loaders and their iterators.
        self._described: List[Dict[str, Any]] = []
        self._described_loaders: Deque[_Loader] = deque(maxlen=MOST_REMEMBERED)
        self._evaluated: Optional[_Loader] = None
        self._evaluation_input_ns = 0

    def install(self) -> None:
        self._watch_class(dataloader.DataLoader)
        fast = functools.partial(self._loop.around_fetch, is_compiling=is_dynamo_compiling)
        iterator = dataloader._BaseDataLoaderIter
        self._hooks.patch("loader", iterator, "__next__", self._before_next, self._after_next, fast)
        watch_workers(self._watch, self._hooks, worker)
        after_import(
            STATEFUL, functools.partial(self._hooks.attempt, "torchdata", self._watch_stateful)
        )

    def _watch_class(self, loader: Any) -> None:
        self._hooks.patch("loader", loader, "__init__", self._before_init)
        # A subclass may make its iterator without the first of these.
        for name in ("__iter__", "_get_iterator")[: 1 + hasattr(loader, "_get_iterator")]:
            self._hooks.patch("loader", loader, name, self._before_iter, self._after_iter)

    def _watch_stateful(self, module: Any) -> None:
        """torchdata's loader calls none of DataLoader's methods, and has workers of its own."""
        self._watch_class(module.StatefulDataLoader)
        watch_workers(self._watch, self._hooks, module)

    def _before_init(self, args: Args, kwargs: Dict[str, Any]) -> None:
        # Trainers rebuild the user's loader around the same dataset. The first line is theirs.
        dataset = args[1] if len(args) > 1 else kwargs.get("dataset")
        if len(self._built_at) > MOST_REMEMBERED:
            self._built_at.clear()
        self._built_at.setdefault(id(dataset), self._watch.here())

    def _before_iter(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        loader, watch = args[0], self._watch
        if watch.depth:
            return None
        known = self._known.get(loader)
        if known is None:
            built_at = self._built_at.get(id(loader.dataset), NO_STACK)
            facts = self.read_options(loader), self.read_arguments(loader)
            known = self._known[loader] = _Loader(loader, built_at, *facts)
        known.used_at = watch.here()
        known.position, known.iterator = 0, NOBODY
        if not watch.is_training_thread():
            return known, None
        self._loop.leave_fast_path()
        if watch.steps and self.trains_from(loader):
            watch.journal.write(records.Epoch(now_ns()))
        if known.workers and getattr(loader, "_iterator", None) is None:
            self._loop.window.close()  # A forked worker would inherit the running profiler.
            watch.sampler.stop()
        return known, watch.enter()

    def _after_iter(self, token: Tuple[_Loader, Optional[Entered]], iterator: Any) -> None:
        known, entered = token
        if entered is not None:
            self._add(known, entered, starts_or_ends_epoch=True)
            self._watch.keep_sampling()
        if iterator is not RAISED:
            self._known[iterator] = known

    def _before_next(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        watch = self._watch
        if watch.depth or not watch.is_training_thread():
            return None
        known = self._known.get(args[0])
        if known is None:
            return None
        self._loop.leave_fast_path()
        known.iterator = id(args[0])
        return known, watch.enter()

    def _after_next(self, token: Tuple[_Loader, Entered], batch: Any) -> None:
        known, entered = token
        counts = None
        if batch is RAISED:
            known.epoch_batches = known.position
        else:
            counts = self._hooks.attempt("batch", known.counter.count, batch, known.batch_size)
            known.batch_bytes = known.batch_bytes or self._hooks.attempt("batch", bytes_of, batch)
        fetches = self._add(known, entered, batch is RAISED or not known.position)
        self.on_batch(batch)
        known.position += 1
        fetches.batches += 1
        if counts is not None:
            fetches.counts.add(counts)

    def _add(self, known: _Loader, entered: Entered, starts_or_ends_epoch: bool) -> _Fetches:
        watch = self._watch
        end_ns, own_ns = watch.leave_unclaimed(entered)
        key = (known, torch.is_grad_enabled())
        fetches = self.pending.get(key)
        if fetches is None:
            if len(self.pending) > MOST_REMEMBERED:
                self.pending.clear()
            fetches = self.pending[key] = _Fetches(entered)
        fetches.end_ns = end_ns
        fetches.own_ns += own_ns
        if starts_or_ends_epoch and known.workers and not known.persistent:
            fetches.restart_ns += own_ns
        if watch.phase in (TRACED, PROFILED):
            watch.journal.write(records.Span("input", entered[0], end_ns, own_ns, known.used_at))
        return fetches

    def trains_from(self, loader: Any) -> bool:
        known, training = self._known.get(loader), self.training
        return bool(known and (known.trains or (training and known.built_at == training.built_at)))

    def training_options(self) -> Any:
        return self.training.options if self.training else None

    def training_iterator(self) -> Any:
        return self._known.key_with_id(self.training.iterator if self.training else NOBODY)

    def note_options(self, loader: Any, iterator: Any = None) -> None:
        """Read a loader's options again, or read them for an iterator that it now drives."""
        known = self._known.get(loader if iterator is None else iterator)
        if known is not None:
            known.read(loader, self.read_options(loader)._replace(identity=known.options.identity))

    def has_workers(self, iterator: Any) -> bool:
        known = self._known.get(iterator)
        return bool(known.workers if known else iterator._num_workers)

    def known_as(self, iterator_id: int) -> Any:
        return self._known.get(self._known.key_with_id(iterator_id))

    def describe_anew(self) -> None:
        del self._described[:]
        if self.training is not None:
            self.training.trains = False

    def _for_evaluation(self) -> List[Tuple[_Loader, bool]]:
        return [key for key in self.pending if not (key[0].trains and key[1])]

    def next_training_fetch_ns(self) -> int:
        starts = [each.entered[0] for (known, _), each in self.pending.items() if known.trains]
        return min(starts, default=0)

    def begin_evaluation(self) -> None:
        starts = [self.pending[key].entered for key in self._for_evaluation()]
        start_ns, claimed_ns = min(starts, default=(now_ns(), self._watch.claimed_ns))
        self._loop.evaluation.begin(start_ns, claimed_ns, self._watch.here())

    def give_to_evaluation(self, ending: bool = False) -> None:
        """When evaluation is `ending`, a new loader's batch is the next training batch."""
        for key in self._for_evaluation():
            if not (ending and key[1] and not key[0].epoch_batches):
                fetches = self.pending.pop(key)
                self._loop.evaluation.extend(fetches.end_ns)
                self._evaluation_input_ns += fetches.own_ns
                self._evaluated = key[0]
        if ending and self._evaluated is not None:
            self._describe(self._evaluated, records.EvaluationLoader)
            at_ns, took_ns = now_ns(), self._evaluation_input_ns
            span = records.Span("evaluation input", at_ns, at_ns, took_ns, self._evaluated.built_at)
            self._watch.journal.write(span)
            self._evaluated, self._evaluation_input_ns = None, 0

    def forget_inference(self) -> None:
        """The loaders that fed the model before training began were an evaluation's."""
        self.describe_anew()
        self.training, self.gave_tensors = None, False
        for known in self._described_loaders:
            known.trains = False

    def settle(self, is_inference: bool = False) -> None:
        """A backward pass has begun, so what is still pending was fetched for training."""
        watch = self._watch
        for (known, with_gradients), fetches in self.pending.items():
            is_trained_on = with_gradients or known.trains or is_inference
            if not is_trained_on and fetches.batches > 1 and watch.steps:
                # The model's calls were hidden, in compiled code perhaps, but this is evaluation.
                self._loop.evaluation.begin(*fetches.entered, known.used_at)
                self._loop.evaluation.extend(fetches.end_ns)
                self._loop.evaluation.close()
                continue
            watch.input_ns += fetches.own_ns
            # Without a batch size, the model's own arguments are the better witness.
            if known.counter.is_certain:
                watch.fetched.add(fetches.counts)
            if fetches.restart_ns:
                span = (fetches.entered[0], fetches.end_ns, fetches.restart_ns, known.used_at)
                watch.journal.write(records.Span("restart", *span))
                watch.spent["restart_ns"] += fetches.restart_ns
                self.restart_ns = fetches.restart_ns
            # Before the first step, loaders also serve to build vocabularies and the like.
            if watch.steps and not known.trains:
                known.trains = True
                self._described_loaders.append(known)
                self._describe(known, records.Loader)
            if self.training not in (None, known) and watch.steps:
                self.replaced_training_loader |= self.training.built_at == known.built_at
            self.training = known
            self.gave_tensors = known.counter.saw_tensors and known.counter.is_certain
        self.pending.clear()

    def _describe(self, known: _Loader, kind: Any) -> None:
        facts = known.describe()
        if facts not in self._described and len(self._described) < MOST_REMEMBERED:
            self._described.append(facts)
            self._watch.journal.write(
                kind(dict(facts, at_ns=now_ns(), batch_bytes=known.batch_bytes))
            )
