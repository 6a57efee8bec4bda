"""Times DataLoaders, and tells training's fetches from evaluation's by what follows them."""

import functools
import inspect
import weakref
from _thread import get_ident
from collections import deque
from typing import Any, Callable, Deque, Dict, List, Optional, Tuple

import torch
from torch.utils.data import dataloader

from ...core import records
from ...core.clock import now_ns
from ...core.evaluation import Evaluation
from ...core.hooks import RAISED, Args
from ...core.imports import after_import
from ...core.sampling import Sampling
from ...core.spans import Entered
from ...core.stacks import NO_STACK
from ...core.steps import PROFILED, TRACED, Counts
from ...core.watch import Watch
from ...core.weak import WeakMap
from ...core.window import Window
from . import private_names
from .batches import BatchCounter, bytes_of, picture_pixels_of
from .identity import Identity, Options, options_of, start_method
from .pictures import note_sizes
from .workers import watch_workers

MOST_REMEMBERED = 64
STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


class KnownLoader:
    """What we know of one DataLoader, kept off the object so that it is never pickled."""

    def __init__(self, loader: Any, built_at: int) -> None:
        self.read(loader)
        self.options: Optional[Options] = None  # Read only for a job with fixes.
        self.built_at, self.used_at = built_at, NO_STACK
        self.kind = type(loader)
        self.streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.counter = BatchCounter()
        self.trains = False
        self.epoch_batches = 0  # Known once an epoch has ended.
        self.position = 0
        self.sizes: Dict[str, Any] = {}  # Of its first batch.
        self.iterator: Callable[[], Any] = lambda: None  # A reference would keep its workers alive.

    def read(self, loader: Any) -> None:
        """Read the options of the loader itself, or of a copy that has the fixes in force."""
        self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.workers, self.pins = loader.num_workers, bool(loader.pin_memory)
        self.stacks_samples = loader.batch_sampler is not None
        # A trainer may wrap the batch sampler, to share its batches out among ranks.
        self.is_shared_out = hasattr(loader.batch_sampler, "batch_sampler")
        self.persistent = getattr(loader, "persistent_workers", False)
        self.queue_depth = self.workers * (getattr(loader, "prefetch_factor", None) or 2)

    def count(self, batch: Any) -> Counts:
        if not self.sizes.get("batch_bytes"):
            self.sizes = {
                "batch_bytes": bytes_of(batch),
                "picture_pixels": picture_pixels_of(batch),
            }
        return self.counter.count(batch, self.batch_size)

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
        self.own_ns = self.restart_ns = self.batches = 0
        self.counts = Counts()


class Loaders:
    def __init__(
        self, watch: Watch, evaluation: Evaluation, window: Window, sampling: Sampling
    ) -> None:
        self.reads_options = False
        self.on_doubtful_fetch: Callable[[], None] = lambda: None  # It may be an evaluation's.
        self.on_batch: Optional[Callable[[Any, KnownLoader], None]] = None
        self._watch, self._evaluation = watch, evaluation
        self._window, self._sampling = window, sampling
        self.reset()

    def reset(self) -> None:
        # By the loader, and whether gradients were on.
        self.pending: Dict[Tuple[KnownLoader, bool], _Fetches] = {}
        self.gave_tensors = False
        self.training: Optional[KnownLoader] = None
        self.replaced_training_loader = False
        self.restart_ns = 0  # What the latest start of an epoch's workers took.
        self._training_fetch_ns = 0
        self._built_at: Dict[int, int] = {}
        self._known = WeakMap()  # Loaders and their iterators.
        self._described: List[Dict[str, Any]] = []
        self._described_loaders: Deque[KnownLoader] = deque(maxlen=MOST_REMEMBERED)
        self._evaluated: Optional[KnownLoader] = None
        self._evaluation_input_ns = 0

    def install(self) -> None:
        private_names.require("loader")
        attempt = self._watch.hooks.attempt
        self._watch_class(dataloader.DataLoader)
        self.time_fetches(dataloader._BaseDataLoaderIter)
        attempt("worker", watch_workers, self._watch, self._sampling)
        after_import(
            "PIL.ImageFile", functools.partial(attempt, "pictures", note_sizes, self._watch)
        )
        after_import(STATEFUL, functools.partial(attempt, "torchdata", self._watch_stateful))

    def time_fetches(self, iterator: Any) -> None:
        self._watch.hooks.patch("loader", iterator, "__next__", self._before_next, self._after_next)

    def _watch_class(self, loader: Any) -> None:
        patch = self._watch.hooks.patch
        patch("loader", loader, "__init__", self._before_init)
        # A subclass may make its iterator without the first of these.
        for name in ("__iter__", "_get_iterator")[: 1 + hasattr(loader, "_get_iterator")]:
            patch("loader", loader, name, self._before_iter, self._after_iter)

    def _watch_stateful(self, module: Any) -> None:
        """Watch torchdata's loader, which calls none of DataLoader's methods."""
        self._watch_class(module.StatefulDataLoader)
        watch_workers(self._watch, self._sampling, module)

    def _before_init(self, args: Args, kwargs: Dict[str, Any]) -> None:
        # Trainers rebuild the user's loader around the same dataset. The first line is theirs.
        dataset = args[1] if len(args) > 1 else kwargs.get("dataset")
        if len(self._built_at) > MOST_REMEMBERED:
            self._built_at.clear()
        self._built_at.setdefault(id(dataset), self._watch.stacks.here())

    def known(self, loader: Any) -> KnownLoader:
        known: Optional[KnownLoader] = self._known.get(loader)
        if known is None:
            built_at = self._built_at.get(id(loader.dataset), NO_STACK)
            known = self._known[loader] = KnownLoader(loader, built_at)
            known.options = options_of(loader, None) if self.reads_options else None
        return known

    def note_fixes(self, known: KnownLoader, changed: Any, identity: Identity) -> None:
        """Describe a loader as a copy of it is, which has the fixes in force."""
        known.read(changed)
        known.options = options_of(changed, identity)

    def note_iterator(self, known: KnownLoader, iterator: Any) -> None:
        self._known[iterator], known.iterator = known, weakref.ref(iterator)

    def _before_iter(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        loader, watch = args[0], self._watch
        if watch.spans.depth:
            return None
        known = self.known(loader)
        known.used_at, known.position = watch.stacks.here(), 0
        if not watch.spans.is_training_thread():
            return known, None
        if watch.steps.count and self.trains_from(known):
            watch.note_epoch()
        if known.workers and getattr(loader, "_iterator", None) is None:
            self._window.close()  # A forked worker would inherit the running profiler.
            self._sampling.stop()
        return known, watch.spans.enter()

    def _after_iter(self, token: Tuple[KnownLoader, Optional[Entered]], iterator: Any) -> None:
        known, entered = token
        if entered is not None:
            self._add(known, entered, None, is_at_edge=True)
            self._sampling.resume()
        if iterator is not RAISED:
            self.note_iterator(known, iterator)

    def _before_next(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        spans = self._watch.spans
        known = not spans.depth and get_ident() == spans.thread and self._known.get(args[0])
        return (known, spans.enter()) if known else None

    def _after_next(self, token: Tuple[KnownLoader, Entered], batch: Any) -> None:
        known, entered = token
        if batch is RAISED:
            known.epoch_batches = known.position
            self._add(known, entered, None, is_at_edge=True, batches=1)
        else:
            counts = self._watch.hooks.attempt_in_detail("batch", known.count, batch)
            self._add(known, entered, counts, is_at_edge=not known.position, batches=1)
            if self.on_batch is not None:
                self.on_batch(batch, known)
        known.position += 1

    def _add(
        self,
        known: KnownLoader,
        entered: Entered,
        counts: Optional[Counts],
        is_at_edge: bool,
        batches: int = 0,
    ) -> None:
        """End a fetch. One at an epoch's edge may have started or stopped workers."""
        steps, with_gradients = self._watch.steps, torch.is_grad_enabled()
        end_ns, own_ns = self._watch.spans.leave_unclaimed(entered)
        if steps.phase in (TRACED, PROFILED):
            span = records.Span("input", entered[0], end_ns, own_ns, known.used_at)
            self._watch.journal.write(span)
        if known.trains:
            if self._training_fetch_ns < steps.start_ns:
                self._training_fetch_ns = entered[0]
            if with_gradients and not is_at_edge:
                self._give_to_step(known, own_ns, counts)
                return
        fetches = self.pending.get((known, with_gradients))
        if fetches is None:
            if len(self.pending) > MOST_REMEMBERED:
                self.pending.clear()
            fetches = self.pending[known, with_gradients] = _Fetches(entered)
            self.on_doubtful_fetch()
        fetches.end_ns = end_ns
        fetches.own_ns += own_ns
        fetches.batches += batches
        fetches.counts.add(counts or Counts())
        if is_at_edge and known.workers and not known.persistent:
            fetches.restart_ns += own_ns

    def _give_to_step(self, known: KnownLoader, own_ns: int, counts: Optional[Counts]) -> None:
        steps, counter = self._watch.steps, known.counter
        steps.input_ns += own_ns
        # Without a batch size, the model's own arguments are the better witness.
        if counts is not None and counter.is_certain:
            steps.fetched.add(counts)
        self.training, self.gave_tensors = known, counter.saw_tensors and counter.is_certain

    @property
    def training_fetch_ns(self) -> int:
        """When this step's first fetch from a training loader began, or zero."""
        return self._training_fetch_ns * (self._training_fetch_ns >= self._watch.steps.start_ns)

    def trains_from(self, known: KnownLoader) -> bool:
        """Whether this loader has fed training, or comes from the same call as one that has."""
        return known.trains or bool(self.training and known.built_at == self.training.built_at)

    def training_options(self) -> Optional[Options]:
        return self.training.options if self.training else None

    def describe_anew(self) -> None:
        del self._described[:]
        if self.training is not None:
            self.training.trains = False

    def _for_evaluation(self) -> List[Tuple[KnownLoader, bool]]:
        return [key for key in self.pending if not (key[0].trains and key[1])]

    def begin_evaluation(self) -> None:
        starts = [self.pending[key].entered for key in self._for_evaluation()]
        start_ns, claimed_ns = min(starts, default=(now_ns(), self._watch.spans.claimed_ns))
        self._evaluation.begin(start_ns, claimed_ns, self._watch.stacks.here())

    def give_to_evaluation(self, ending: bool = False) -> None:
        """Count the pending fetches as evaluation. At its end, a new loader's may train."""
        for key in self._for_evaluation():
            if not (ending and key[1] and not key[0].epoch_batches):
                fetches = self.pending.pop(key)
                self._evaluation.extend(fetches.end_ns)
                self._evaluation_input_ns += fetches.own_ns
                self._evaluated = key[0]
        if ending and self._evaluated is not None:
            self._describe(self._evaluated, records.EvaluationLoader)
            at_ns, took_ns = now_ns(), self._evaluation_input_ns
            span = records.Span("evaluation input", at_ns, at_ns, took_ns, self._evaluated.built_at)
            self._watch.journal.write(span)
            self._evaluated, self._evaluation_input_ns = None, 0

    def forget_inference(self) -> None:
        """Take the loaders that fed the model before training began for an evaluation's."""
        self.describe_anew()
        self.training, self.gave_tensors = None, False
        for known in self._described_loaders:
            known.trains = False

    def settle(self, is_inference: bool = False) -> None:
        """Give the pending fetches to the step, since a backward pass shows that it trains."""
        while self.pending:
            known, with_gradients = key = next(iter(self.pending))
            fetches, has_stepped = self.pending.pop(key), self._watch.steps.count
            is_trained_on = with_gradients or known.trains or is_inference
            if not is_trained_on and fetches.batches > 1 and has_stepped:
                # The model's calls were hidden, in compiled code perhaps, but this is evaluation.
                self._evaluation.begin(*fetches.entered, known.used_at)
                self._evaluation.extend(fetches.end_ns)
                self._evaluation.close()
                continue
            if fetches.restart_ns:
                span = (fetches.entered[0], fetches.end_ns, fetches.restart_ns, known.used_at)
                self._watch.spans.record("restart", *span)
                self.restart_ns = fetches.restart_ns
            # Before the first step, loaders also serve to build vocabularies and the like.
            if has_stepped and not known.trains:
                known.trains = True
                self._described_loaders.append(known)
                self._describe(known, records.Loader)
            if self.training and self.training is not known and has_stepped:
                self.replaced_training_loader |= self.training.built_at == known.built_at
            self._give_to_step(known, fetches.own_ns, fetches.counts)

    def describe_unused(self, loader: Any) -> None:
        """Describe a loader that looks like one for validation, which may be long in coming."""
        self._describe(self.known(loader), records.EvaluationLoader)

    def _describe(self, known: KnownLoader, kind: Any) -> None:
        facts = known.describe()
        if facts not in self._described and len(self._described) < MOST_REMEMBERED:
            self._described.append(facts)
            self._watch.journal.write(kind(dict(facts, at_ns=now_ns(), **known.sizes)))
