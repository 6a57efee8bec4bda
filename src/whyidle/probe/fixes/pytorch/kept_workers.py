"""`persistent_workers` in the user's real run, with the order and the seeds that new workers get.

torch's own option changes both. Here each epoch still builds its iterator, which takes over the
workers of the one before if neither they nor the training process have changed the dataset.
"""

import atexit
import itertools
import weakref
from typing import Any, NamedTuple, Optional

import torch
from torch.utils.data import IterableDataset, _utils, dataloader

from ...core import heap, patches
from ...core.fix import Fix
from ...core.hooks import came_from_signal_handler
from ...core.transparent import wraps
from ...core.weak import WeakMap
from ..speculation.dependencies import Dependencies
from ..speculation.memory import InexactError
from . import worker_orders
from .prebuilding import LEAST_FREE_BYTES, LEAST_PATIENCE_S, process_context, reason_for
from .read_ahead import NEEDS, is_supported

_Iterator: Any = dataloader._MultiProcessingDataLoaderIter
_Base: Any = dataloader._BaseDataLoaderIter
_signals: Any = _utils.signal_handling


class Origin(NamedTuple):
    """What a set of workers was started from."""

    loader: Any  # A weak reference.
    options: Any
    source: Dependencies


def _options(loader: Any) -> Any:
    parts = (loader.dataset, loader.collate_fn, loader.worker_init_fn)
    sizes = (loader.num_workers, loader.prefetch_factor, loader.pin_memory)
    return list(map(id, parts)), sizes, process_context()


class KeptWorkers(Fix):
    is_safe_online = True
    changed = False
    _parked: Any = None  # An iterator of ours that holds the workers between two epochs.

    @classmethod
    def prepare(cls, loop: Any) -> None:
        worker_orders.listen_in_workers(loop)

    def install(self) -> None:
        self._news = worker_orders.News(self.loop, "persistent_workers")
        self._origins = WeakMap()  # By their first worker.
        self._prepared = 0  # The id of an iterator whose base has been initialised.
        if not is_supported():
            return self.give_up(NEEDS)
        prepare, start, self._shut_down = (
            _Base.__init__,
            _Iterator.__init__,
            _Iterator._shutdown_workers,
        )

        @wraps(prepare)
        def prepare_once(iterator: Any, loader: Any) -> None:
            if id(iterator) != self._prepared:
                prepare(iterator, loader)

        @wraps(start)
        def start_or_take_over(iterator: Any, loader: Any) -> Any:
            if not (self.is_on and type(iterator) is _Iterator and self._is_for_training(loader)):
                return start(iterator, loader)
            prepare(iterator, loader)  # This draws the seed, and may change the dataset.
            if self._guarded(self._take_over, iterator, loader):
                return iterator._reset(loader, first_iter=True)
            origin = self._guarded(self._note_origin, loader) if self.is_on else None
            self._prepared = id(iterator)
            try:
                start(iterator, loader)
            finally:
                self._prepared = 0
            if origin:
                origin.source.follow_forks()
                self._origins[iterator._workers[0]] = origin
            return None

        @wraps(self._shut_down)
        def park_or_shut_down(iterator: Any) -> None:
            if not (self.is_on and self._guarded(self._park, iterator)):
                self._shut_down(iterator)

        _Base.__init__, _Iterator.__init__ = prepare_once, start_or_take_over
        _Iterator._shutdown_workers = park_or_shut_down
        patches.on_fork(lambda: None, self._disown)
        atexit.register(self.turn, False)
        return None

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            if came_from_signal_handler(error):
                raise
            return self.give_up(reason_for(error))

    def _is_for_training(self, loader: Any) -> bool:
        is_suited = not (loader.persistent_workers or isinstance(loader.dataset, IterableDataset))
        is_here = self.loop.watch.is_training_thread()
        return bool(is_suited and is_here and self.loop.runtime.loaders.trains_from(loader))

    def _note_origin(self, loader: Any) -> Origin:
        method = (loader.multiprocessing_context or torch.multiprocessing).get_start_method()
        self._news.write("wanted", method)
        parts = loader.dataset, loader.collate_fn, loader.worker_init_fn
        source = worker_orders.sources_of(*parts, is_forked=method == "fork")
        return Origin(weakref.ref(loader), _options(loader), source)

    def _park(self, iterator: Any) -> bool:
        """Only at the end of a whole epoch, when no batch is on its way."""
        workers = getattr(iterator, "_workers", None)
        if not workers or not self._origins.get(workers[0]) or iterator._shutdown:
            return False
        if iterator._rcvd_idx < iterator._send_idx or self._parked is not None:
            return False
        if not worker_orders.can_send(self.loop, iterator):
            return False
        if heap.available_bytes() < LEAST_FREE_BYTES + heap.private_bytes():
            raise InexactError("the job has too little memory to keep workers between epochs")
        _signals._remove_worker_pids(id(iterator))  # The job must not fail if one dies meanwhile.
        iterator._worker_pids_set = False
        self._parked = object.__new__(_Iterator)
        vars(self._parked).update(vars(iterator))
        iterator._shutdown = True
        for queue in iterator._index_queues:
            worker_orders.send(queue, "report")
        return True

    def _take_over(self, iterator: Any, loader: Any) -> bool:
        parked = self._parked
        if parked is None:
            return False
        origin = self._origins.get(parked._workers[0])
        if origin.loader() is not loader:
            raise InexactError("the job builds a new loader for each epoch")
        if origin.options != _options(loader) or origin.source.have_changed():
            raise InexactError("training changes what batches are built from between epochs")
        for _ in parked._workers:
            has_answered, answer = parked._try_get_data(6 * LEAST_PATIENCE_S)
            if not has_answered or answer[1]:
                raise InexactError(answer[1] if has_answered else "a worker gave no answer")
        if not all(each.is_alive() for each in parked._workers):
            raise InexactError("a worker died")
        vars(iterator).update({**vars(parked), **vars(iterator)})
        parked._shutdown, self._parked = True, None
        iterator._worker_queue_idx_cycle = itertools.cycle(range(iterator._num_workers))
        for queue in iterator._index_queues:
            worker_orders.send(queue, "begin_epoch", iterator._base_seed)
        _signals._set_worker_pids(id(iterator), tuple(each.pid for each in iterator._workers))
        iterator._worker_pids_set = self.changed = True
        self.stack = self.loop.runtime.loaders.training.built_at
        return True

    def _disown(self) -> None:
        if self._parked is not None:
            self._parked._shutdown = True
        self._parked, self.is_on = None, False

    def turn(self, on: bool) -> None:
        super().turn(on)
        if not self.is_on:
            parked, self._parked, self._origins = self._parked, None, WeakMap()
            self._news.withdraw("wanted")
            if parked is not None:
                self._shut_down(parked)

    def obstacle(self) -> Optional[str]:
        return None if self.changed else "no epoch ran to its end on workers of a plain DataLoader"
