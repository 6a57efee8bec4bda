"""Lets `run --auto` give orders to a DataLoader's own workers, through their queues of batches."""

import contextlib
import hashlib
import inspect
import os
import shutil
from collections import deque
from typing import Any, Deque, Dict, Iterator, Optional

from torch.utils.data import _DatasetKind, dataloader
from torch.utils.data._utils import fetch, worker

from ...adapters.pytorch import generators
from ...core import patches
from ...core.clock import now_ns
from ...core.ranks import starter_pid
from ...core.transparent import wraps
from ..speculation import pool
from ..speculation.dependencies import Dependencies
from ..speculation.memory import InexactError
from . import prebuilding
from .packing import ATOMS, Packed, inspect_tensor

MARK = "whyidle"


class News:
    """What a training process and its workers tell each other of one fix, as small files."""

    def __init__(self, loop: Any, fix: str, trainer: Optional[int] = None) -> None:
        name = "auto-%d-%s-" % (trainer or os.getpid(), fix)
        self._stem = os.path.join(loop.watch.journal.folder, name)

    def write(self, subject: str, text: str = "yes") -> None:
        with contextlib.suppress(OSError):
            os.symlink(text, self._stem + subject)

    def read(self, subject: str) -> Optional[str]:
        try:
            return os.readlink(self._stem + subject)
        except OSError:
            return None

    def withdraw(self, subject: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._stem + subject)


def can_send(loop: Any, iterator: Any) -> bool:
    """A worker that does not listen would take an order for a batch."""
    is_plain = type(iterator) is dataloader._MultiProcessingDataLoaderIter
    if not (is_plain and getattr(iterator, "_in_order", True)):
        return False
    news = News(loop, "listening")
    return all(news.read(str(each.pid)) for each in iterator._workers)


def send(queue: Any, order: str, *arguments: Any) -> None:
    queue.put((MARK, order, arguments))


def sources_of(dataset: Any, collate: Any, init: Any, is_forked: bool) -> Dependencies:
    return Dependencies((dataset, collate, init), inspect_tensor, ATOMS, is_forked)


def listen_in_workers(loop: Any) -> None:
    hooked: Any = worker._worker_loop
    if getattr(hooked, "takes_orders", False):
        return

    @wraps(hooked)
    def worker_loop(*args: Any, **kwargs: Any) -> Any:
        terms = dict(inspect.signature(hooked).bind(*args, **kwargs).arguments)
        if terms.get("dataset_kind") != _DatasetKind.Map:
            return hooked(*args, **kwargs)
        inbox = Inbox(loop, terms)
        listening, run = News(loop, "listening", starter_pid()), hooked
        listening.write(str(os.getpid()))
        try:
            while True:
                try:
                    return run(**{**terms, "index_queue": inbox})
                except NewEpoch as epoch:  # torch's own code then seeds and initialises it anew.
                    terms["base_seed"], run = epoch.args[0], getattr(hooked, "__wrapped__", hooked)
                    if loop.watch.is_worker and not loop.watch.sampler.running:
                        loop.watch.sampler.start()
        finally:
            loop.watch.sampler.stop()
            listening.withdraw(str(os.getpid()))

    vars(worker_loop)["takes_orders"] = True
    worker._worker_loop = worker_loop


class NewEpoch(BaseException):
    pass


class Inbox:
    """Stands in for a worker's queue, and carries out the orders that it finds there."""

    def __init__(self, loop: Any, terms: Dict[str, Any]) -> None:
        self._terms, self._may_draw = terms, loop.plan.online == "numerics"
        self._news = News(loop, "workers", starter_pid())
        self._keys: Deque[Any] = deque()
        self._ahead: Optional[prebuilding.Prebuilder] = None
        self._build: Any = None
        self._watch = loop.watch
        self._source: Optional[Dependencies] = None
        self._first: Any = None  # What it takes to build this epoch's first batch again.
        self._audit = "audited-in-%d" % terms["worker_id"]
        self._refusal = "it began before it was asked to stay"
        self._keeping = News(loop, "persistent_workers", starter_pid())
        start_method = self._keeping.read("wanted")
        if start_method:
            self._guarded(self._prepare_to_stay, start_method == "fork")

    def get(self, *args: Any, **kwargs: Any) -> Any:
        while True:
            item = self._terms["index_queue"].get(*args, **kwargs)
            if not (type(item) is tuple and item[0] == MARK):
                return item
            getattr(self, item[1])(*item[2])

    def _guarded(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self._source, self._refusal = None, prebuilding.reason_for(error)

    def _hook_fetches(self) -> None:
        """As late as can be, so that a worker with no orders runs as it always did."""
        if self._build is not None:
            return
        self._build = fetch._MapDatasetFetcher.fetch
        # An isolated child that wrote to a journal would be killed for it.
        patches.on_fork(lambda: None, lambda: setattr(self._watch.journal, "broken", True))
        self._fetcher: Any = None

        @wraps(self._build)
        def fetch_batch(fetcher: Any, key: Any) -> Any:
            if self._fetcher is not None or fetcher.dataset is not self._terms["dataset"]:
                return self._build(fetcher, key)  # For a loader inside the dataset.
            self._fetcher = fetcher
            try:
                return self._fetch(fetcher, key)
            finally:
                self._fetcher = None

        fetch._MapDatasetFetcher.fetch = fetch_batch  # type: ignore[method-assign]

    def _fetch(self, fetcher: Any, key: Any) -> Any:
        if self._source and self._first is None and not self._keeping.read(self._audit):
            states, began_ns = generators.states(), now_ns()
            batch = self._build(fetcher, key)
            took_s = (now_ns() - began_ns) / 1e9
            self._guarded(
                lambda: setattr(self, "_first", (fetcher, key, states, took_s, _digest(batch)))
            )
            return batch
        ahead = self._ahead
        if ahead is None or not self._keys:
            return self._build(fetcher, key)
        self._keys.popleft()
        batch = ahead.fetch(fetcher, key, self._keys)
        if ahead.audits:
            self._news.write("audited-%d" % min(ahead.audits, prebuilding.FIRST_AUDITS))
        if ahead.drew:
            self._news.write("drew")
        # Its queue will now be full more often, and each batch there is a file in /dev/shm.
        wanted_bytes = 2 * self._terms["num_workers"] * ahead.batch_bytes
        with contextlib.suppress(OSError):
            if shutil.disk_usage("/dev/shm").free < wanted_bytes:
                self._refuse("/dev/shm has too little room for more batches")
        return batch

    def _refuse(self, reason: str) -> None:
        self._news.write("refused", reason)
        self.read_ahead(0, [])

    # The orders.

    def read_ahead(self, helpers: int, keys: Any) -> None:
        """The next batch that it is asked for should be the first of these."""
        self._keys = deque(() if self._news.read("refused") else keys)
        if self._ahead is None:
            self._hook_fetches()
            self._ahead = prebuilding.Prebuilder(self._build, self._may_draw, self._refuse)
            if self._news.read("audited-%d" % prebuilding.FIRST_AUDITS):  # In an earlier epoch.
                self._ahead.audits = prebuilding.FIRST_AUDITS
        self._ahead.end_epoch()
        self._ahead.workers = helpers

    def report(self) -> None:
        """Answers why it cannot serve another epoch as a new worker would, if it cannot."""
        self.read_ahead(0, [])
        if self._source is not None:
            self._guarded(self._check_unchanged, self._source)
        self._terms["data_queue"].put((MARK, "" if self._source else self._refusal))

    def begin_epoch(self, seed: int) -> None:
        raise NewEpoch(seed)

    def _prepare_to_stay(self, is_forked: bool) -> None:
        terms = self._terms
        self._source = sources_of(
            terms["dataset"], terms["collate_fn"], terms["init_fn"], is_forked
        )
        self._source.follow_forks()
        self._hook_fetches()

    def _check_unchanged(self, source: Dependencies) -> None:
        if source.have_changed():
            raise InexactError("a worker changes its dataset, which a new one would not see")
        if self._first is None:
            return
        (fetcher, key, states, took_s, digest), self._first = self._first, None

        def work(_place: int, _guard: Any) -> Iterator[pool.Result]:
            generators.restore(states)
            prebuilding.collate_in_private_memory()
            yield _digest(self._build(fetcher, key)), []

        patience_s = prebuilding.LEAST_PATIENCE_S + prebuilding.PATIENCE * took_s
        with contextlib.closing(pool.Pool(1, work)) as again, again.next_result(patience_s) as now:
            if now != digest:
                raise InexactError("a batch differs once a worker has built others")
        self._keeping.write(self._audit)


def _digest(batch: Any) -> bytes:
    return hashlib.sha256(Packed(batch, by_value=True).to_bytes()).digest()
