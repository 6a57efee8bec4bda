"""`workers=N` in the user's real run: batches are built ahead by whichever process fetches them."""

import atexit
import itertools
import os
import sys
import weakref
from typing import Any, Iterator, Optional

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from ...adapters.pytorch import generators
from ...core import patches
from ...core.fix import Fix
from ...core.hooks import came_from_signal_handler
from ...core.transparent import wraps
from ..speculation import isolation, pool
from . import worker_orders
from .prebuilding import LEAST_PATIENCE_S, Prebuilder, reason_for

KEYS_PER_WORKER = 256
NEEDS = "it needs Python 3.8, on x86-64 or ARM64"
_C: Any = torch._C


def is_supported() -> bool:
    return sys.hexversion >= 0x03080000 and os.uname().machine in isolation.SYSTEM_CALLS


class Guesses:
    """Runs a forked copy of an iterator's sampler, and tells its workers what will come."""

    def __init__(self, iterator: Any) -> None:
        self.iterator, self.sampler = weakref.ref(iterator), iterator._sampler_iter
        self.due_index = iterator._send_idx
        self._length, states = KEYS_PER_WORKER * iterator._num_workers, generators.states()

        def work(_place: int, _guard: Any) -> Iterator[pool.Result]:
            generators.restore(states)
            while True:
                yield list(itertools.islice(self.sampler, self._length)), []

        self.pool = pool.Pool(1, work)

    def send(self, iterator: Any, helpers: int) -> None:
        """The iterator gives its workers a batch each in turn."""
        workers, latest = iterator._num_workers, iterator._task_info[iterator._send_idx - 1][0]
        with self.pool.next_result(LEAST_PATIENCE_S) as keys:
            for turn in range(workers):
                queue = iterator._index_queues[(latest + 1 + turn) % workers]
                worker_orders.send(queue, "read_ahead", helpers, keys[turn::workers])
        self.due_index += self._length

    def close(self) -> None:
        self.pool.close()
        iterator: Any = self.iterator()
        for queue in iterator._index_queues if iterator is not None else ():
            if not iterator._shutdown:
                worker_orders.send(queue, "read_ahead", 0, [])


class ReadAhead(Fix):
    is_safe_online = True
    _guesses: Optional[Guesses] = None

    @classmethod
    def prepare(cls, loop: Any) -> None:
        worker_orders.listen_in_workers(loop)

    def install(self) -> None:
        build: Any = fetch._MapDatasetFetcher.fetch
        self.own = Prebuilder(build, self.loop.plan.online == "numerics", self.give_up)
        self.own.workers = self.workers = int(self.value)
        self.news = worker_orders.News(self.loop, "workers")
        if not is_supported():
            return self.give_up(NEEDS)
        iterators: Any = dataloader._MultiProcessingDataLoaderIter
        put_index = iterators._try_put_index

        @wraps(build)
        def fetch_ahead(fetcher: Any, key: Any) -> Any:
            iterator: Any = self._training_iterator() if self.is_on else None
            is_plain = type(iterator) is dataloader._SingleProcessDataLoaderIter
            # A worker's thread would have neither of these.
            in_mode = _C._is_any_autocast_enabled() or _C._autograd._profiler_enabled()
            if is_plain and iterator._dataset_fetcher is fetcher and not in_mode:
                return self.own.fetch(fetcher, key, iterator._sampler_iter)
            return build(fetcher, key)

        @wraps(put_index)
        def guess_first(iterator: Any) -> Any:
            if self.is_on and iterator is self._training_iterator():
                try:
                    self._tell_workers(iterator)
                except Exception as error:
                    if came_from_signal_handler(error):
                        raise
                    self.give_up(reason_for(error))
            return put_index(iterator)

        fetch._MapDatasetFetcher.fetch = fetch_ahead  # type: ignore[method-assign]
        iterators._try_put_index = guess_first
        patches.on_fork(lambda: None, self._disown)
        atexit.register(self._finish)
        return None

    def _training_iterator(self) -> Any:
        watch, loaders = self.loop.watch, self.loop.runtime.loaders
        if not (watch.active and watch.is_training_thread() and self.loop.runtime.is_stepping()):
            return None
        self.stack = loaders.training.built_at if loaders.training else self.stack
        return loaders.training_iterator()

    def _tell_workers(self, iterator: Any) -> None:
        guesses = self._guesses
        if guesses is None or guesses.sampler is not iterator._sampler_iter:
            self._stop_guessing()
            has_more = iterator._send_idx - 1 in iterator._task_info
            if not (has_more and worker_orders.can_send(self.loop, iterator)):
                return
            if self._was_refused():
                return
            guesses = self._guesses = Guesses(iterator)
        if iterator._send_idx == guesses.due_index and not self._was_refused():
            guesses.send(iterator, max(self.workers // iterator._num_workers, 1))

    def _was_refused(self) -> bool:
        reason = self.news.read("refused")
        if reason is not None:
            self.give_up(reason)
        return reason is not None

    def _stop_guessing(self) -> None:
        guesses, self._guesses = self._guesses, None
        if guesses is not None:
            guesses.close()

    def _disown(self) -> None:
        self._guesses = None
        self.turn(False)

    def _finish(self) -> None:
        self._was_refused()
        self.turn(False)
        pool.reap()

    def turn(self, on: bool) -> None:
        super().turn(on)
        if not self.is_on:
            self.own.end_epoch()
            self._stop_guessing()

    def obstacle(self) -> Optional[str]:
        if self._was_refused():
            return self.gave_up
        if self.own.audits or self.news.read("audited-1") is not None:
            return None
        return "training does not fetch by index from a plain DataLoader itself"
