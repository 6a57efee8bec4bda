"""Feeds a running job from a loader that is built like its own, but with other fixes.

The job keeps its iterator and the length of its epochs. Each switch starts the other loader as an
epoch would, so nothing that was built beforehand is used, and the cost of that start is measured.
"""

import contextlib
import functools
import inspect
import itertools
import weakref
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader

from ...adapters.pytorch.identity import length_of, options_of
from ...core.clock import now_ns
from ...core.transparent import wraps

MOST_RECORDED = 2000000
_OPTIONS = list(inspect.signature(DataLoader.__init__).parameters)[1:]
_SINGLE, _BASE = dataloader._SingleProcessDataLoaderIter, dataloader._BaseDataLoaderIter
_PLAIN_ITERATORS = (_SINGLE, dataloader._MultiProcessingDataLoaderIter, type(None))

Arguments = Dict[str, Any]


def arguments_of(loader: Any) -> Arguments:
    arguments = {name: getattr(loader, name) for name in _OPTIONS if hasattr(loader, name)}
    if not loader.num_workers:
        arguments.pop("prefetch_factor", None)
    return arguments


class _Draws:
    """The job's own sampler, drawn on from block to block. A replay goes back to what it gave."""

    def __init__(self, sampler: Any) -> None:
        self.position: Optional[int] = None
        self.batch_size = getattr(sampler, "batch_size", None)
        self._sampler = sampler
        self._new = itertools.chain.from_iterable(itertools.repeat(sampler))
        self._recorded: List[Any] = []

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for _ in itertools.islice(itertools.count(), length_of(self._sampler)):
            if self.position is None or self.position >= MOST_RECORDED:
                yield next(self._new)
                continue
            while len(self._recorded) <= self.position:
                self._recorded.append(next(self._new))
            self.position += 1
            yield self._recorded[self.position - 1]


class _Endless:
    def __init__(self, sampler: Any) -> None:
        self.batch_sampler = sampler
        self.batch_size = getattr(sampler, "batch_size", None)
        self.is_ended = False

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        keys = itertools.chain.from_iterable(itertools.repeat(self.batch_sampler))
        return itertools.takewhile(lambda _: not self.is_ended, keys)


class _Variant:
    """The loader with one set of fixes."""

    def __init__(self, loader: Any, identity: Any) -> None:
        self.loader, self.options = loader, options_of(loader, identity)
        self.start_ns = self.stop_ns = 0
        self.keys: Optional[_Endless] = None
        if not self.options.streams:
            self.keys = _Endless(loader._index_sampler)
            vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self.keys

    def start(self) -> Tuple[Any, Any]:
        """Gives an iterator and its first batch."""
        recurs = not self.options.persistent or self.loader._iterator is not None
        if self.keys:
            self.keys.is_ended = False
        start_ns, iterator = now_ns(), iter(self.loader)
        batch = iterator._next_data()
        self.start_ns = now_ns() - start_ns if recurs and self.options.workers else self.start_ns
        return iterator, batch

    def stop(self, iterator: Any, for_good: bool) -> None:
        """As at an epoch's end. Workers that last must not go on building in another's time."""
        if self.options.workers and self.keys:
            self.keys.is_ended = True
            with contextlib.suppress(StopIteration):
                while True:
                    start_ns = now_ns()
                    iterator._next_data()
            self.stop_ns = now_ns() - start_ns
        if for_good or not self.options.persistent:
            self.close(iterator)

    def close(self, iterator: Any = None) -> None:
        for each in (iterator, getattr(self.loader, "_iterator", None)):
            getattr(each, "_shutdown_workers", bool)()
        self.loader._iterator = None


class StandIn:
    def __init__(self, loop: Any, build: Callable[[Arguments, Any], Any]) -> None:
        self.iterator: Any = None
        self.around_fetch: Callable[[], None] = lambda: None
        self._loop = loop
        self._loaders = loop.runtime.loaders
        self._build = build
        self._source: Optional[Arguments] = None
        self._variants: Dict[Tuple[Any, ...], _Variant] = {}
        self._fixes: Tuple[Any, ...] = ()
        self._first_batch: Optional[int] = None
        self._was_fetched = self._job_epoch_ended = False

    @property
    def is_running(self) -> bool:
        return self._source is not None

    def can_run(self, changes_batches: bool = False) -> bool:
        known = self._loaders.training
        if known is None or known.arguments is None or not known.iterator:
            return False
        # A trainer has shared the batches out among ranks, and only it knows how.
        is_shared_out = hasattr(known.arguments["batch_sampler"], "batch_sampler")
        is_plain = type(self._loaders.training_iterator()) in _PLAIN_ITERATORS
        return is_plain and not (changes_batches and is_shared_out)

    def begin_block(self, block: Dict[str, Any]) -> None:
        switched = self._loop.fixes.switched_on()
        fixes = tuple(each for each in switched if hasattr(each[1], "rebind") and each[1].is_on)
        # The checks and a diagnosis look into workers from their start.
        needs_new_workers = bool(block["replay"] or block["diagnosis"])
        if not self.is_running and (fixes or block["replay"]) and self.can_run():
            self._take_over()
        if fixes != self._fixes or needs_new_workers or self._first_batch is not None:
            self._stop(needs_new_workers)
        if needs_new_workers or block["begins_comparison"]:
            for key, variant in self._variants.items():
                if key != fixes or self.iterator is None:
                    variant.close()
        self._fixes, self._was_fetched = fixes, False
        self._first_batch = block["first_batch"] if block["replay"] else None

    def block_facts(self) -> Dict[str, Any]:
        variant = self._variants.get(self._fixes)
        if self._fixes and not self._was_fetched:  # The job keeps batches of its own in store.
            return {"unswitchable": [name for name, _ in self._fixes]}
        if variant is None:
            return {}
        return {"restart_ns": variant.start_ns + variant.stop_ns, "stands_in": True}

    def _stop(self, for_good: bool) -> None:
        iterator, self.iterator = self.iterator, None
        if iterator is not None and any(fix.gave_up for _, fix in self._fixes):
            self._variants[self._fixes].close(iterator)
        elif iterator is not None:
            self._variants[self._fixes].stop(iterator, for_good)

    def _take_over(self) -> None:
        known, own = self._loaders.training, self._loaders.training_iterator()
        self._identity = known.options.identity
        self._follow(known.arguments)
        if own is not None:
            getattr(own, "_shutdown_workers", bool)()
            self._serve(own)
        get_iterator: Any = DataLoader._get_iterator

        @wraps(get_iterator)
        def served_if_training(loader: Any) -> Any:
            if not self._is_training(loader):
                return get_iterator(loader)
            iterator = object.__new__(_SINGLE)
            _BASE.__init__(iterator, loader)
            self._serve(iterator)
            return iterator

        DataLoader._get_iterator = served_if_training  # type: ignore[method-assign]

    def _is_training(self, loader: Any) -> bool:
        """The job may build its loader, and even its dataset, anew for each epoch."""
        assert self._source is not None
        is_ours = any(each.loader is loader for each in self._variants.values())
        if is_ours or not self._loop.runtime.is_stepping():
            return False
        if self._loaders.read_options(loader).identity != self._identity:
            return False
        if loader.dataset is self._source["dataset"]:
            return True
        if self._job_epoch_ended and self._identity and self._identity["shuffled"]:
            self._follow(arguments_of(loader))
            return True
        return False

    def _follow(self, source: Arguments) -> None:
        self._stop(for_good=True)
        while self._variants:
            self._variants.popitem()[1].close()
        self._source, batches = source, source["batch_sampler"]
        self._keys_in_batch = batches.batch_size if type(batches) is BatchSampler else 1
        drawn = batches.sampler if type(batches) is BatchSampler else batches
        self._draws = _Draws(source["sampler"] if batches is None else drawn)

    def _arguments(self) -> Arguments:
        assert self._source is not None
        arguments = dict(self._source, sampler=None, batch_sampler=None)
        batches = self._source["batch_sampler"]
        if isinstance(arguments["dataset"], IterableDataset):
            return arguments
        if batches is None:
            return dict(arguments, sampler=self._draws)
        ours: Any = self._draws
        if type(batches) is BatchSampler:
            ours = BatchSampler(ours, batches.batch_size, batches.drop_last)
        return dict(arguments, batch_sampler=ours, batch_size=1, drop_last=False)

    def _serve(self, iterator: Any) -> None:
        own: Any = weakref.proxy(iterator)
        length = length_of(iterator._index_sampler)
        known = functools.partial(self._loaders.known_as, id(iterator))
        self._job_epoch_ended = False

        def next_data() -> Any:
            try:
                if length is not None and own._num_yielded >= length:
                    raise StopIteration
                is_first = self.iterator is None or not own._num_yielded
                batch = self._fetch()
            except StopIteration:
                self._job_epoch_ended = True
                raise
            if is_first and known() is not None:
                variant = self._variants[self._fixes]
                known().read(variant.loader, variant.options)
                own._pin_memory = self.iterator._pin_memory
            return batch

        iterator._next_data = next_data
        iterator._reset = functools.partial(_BASE._reset, own)

    def _fetch(self) -> Any:
        self._was_fetched = True
        if any(fix.gave_up for _, fix in self._fixes):
            self._stop(for_good=True)
            self._fixes = tuple(each for each in self._fixes if not each[1].gave_up)
        self.around_fetch()
        try:
            return self._start() if self.iterator is None else self.iterator._next_data()
        except StopIteration:  # A stream has ended, and the job's epoch with it.
            self._stop(for_good=False)
            raise
        finally:
            self.around_fetch()

    def _start(self) -> Any:
        if self._fixes not in self._variants:
            loader = self._build(self._arguments(), list(self._fixes))
            self._variants[self._fixes] = _Variant(loader, self._identity)
        first = self._first_batch
        self._draws.position = None if first is None else first * self._keys_in_batch
        self.iterator, batch = self._variants[self._fixes].start()
        return batch
