"""Workers for a running job's loader, which leave its batches bit for bit as they would be.

The job's own sampler still chooses each batch when it always did. Workers run a forked copy of it
to guess the next ones, and their batch is used only if nothing says that it could differ.
"""

import atexit
import contextlib
import functools
import itertools
import os
import sys
import weakref
from typing import Any, Dict, Iterator, NamedTuple, Optional, Tuple

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from ...adapters.pytorch import generators
from ...core import heap, patches
from ...core.clock import now_ns
from ...core.fix import Fix, first_line
from ...core.hooks import came_from_signal_handler
from ...core.transparent import wraps
from ..speculation import isolation, pool
from ..speculation.dependencies import Dependencies
from ..speculation.memory import InexactError
from .packing import ATOMS, Packed, Unpacker, inspect_tensor

FIRST_AUDITS = 4
REST_PER_AUDIT = 100  # Times as long as the audit took.
LEAST_PATIENCE_S, PATIENCE = 10.0, 30
MOST_EARLY_ENDS, LEAST_TURNS = 3, 3
WORKER_BYTES, LEAST_FREE_BYTES = 32 * 2**20, 128 * 2**20
MEMORY_POLL_NS = 200000000
DRAWS = "building a batch draws random numbers"
_NOTHING = object()
_C: Any = torch._C


class Built(NamedTuple):
    key: bytes
    pickled: bytes
    sizes: Any
    files: Dict[str, isolation.Stamp]
    drew: bool


class StaleError(InexactError):
    """What was built ahead no longer holds, but workers that are forked anew would."""


def _context() -> Tuple[Any, ...]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.get_default_dtype(), torch.get_num_threads(), deterministic, os.getcwd()


class Epoch:
    """The workers for what is left of one iterator."""

    def __init__(self, iterator: Any, key: Any, fix: "ReadAhead") -> None:
        fetcher = iterator._dataset_fetcher
        self.fetcher = weakref.ref(fetcher)
        self.source = Dependencies((fetcher.dataset, fetcher.collate_fn), inspect_tensor, ATOMS)
        self.seed = int.from_bytes(os.urandom(6), "little")
        self.was_forked_from = False
        self._context, self._checked_ns = _context(), 0
        self._worker_bytes = WORKER_BYTES + (pool.DEPTH + 2) * fix.batch_bytes
        # The workers keep a copy of whatever the job writes to from here on.
        copied_bytes = heap.private_bytes() - self.source.buffers.paged_bytes
        self._require_memory(
            copied_bytes + fix.workers * (self._worker_bytes + self.source.size_bytes)
        )
        keys = itertools.chain([key], iterator._sampler_iter)
        work = functools.partial(self._work, fetcher, keys, generators.states(), fix)
        self.pool = pool.Pool(fix.workers, work)

    def _require_memory(self, wanted_bytes: int) -> None:
        self._checked_ns = now_ns()
        if heap.available_bytes() < LEAST_FREE_BYTES + wanted_bytes:
            raise InexactError("the job has too little memory to spare for workers")

    def _work(
        self, fetcher: Any, keys: Any, states: Any, fix: "ReadAhead", place: int, guard: Any
    ) -> Iterator[pool.Result]:
        generators.restore(states)  # A fork reseeds Python's.
        _C.set_num_threads(1 if fix.may_draw else self._context[1])
        for number, key in itertools.islice(enumerate(keys), place, None, fix.workers):
            label = _label(key)
            # With other states than the job's, so that even a draw that is undone shows.
            with generators.seeded(self.seed + number) as before:
                guard.begin()
                batch = fix.build(fetcher, key)
                files, drew = guard.end(), generators.have_drawn_since(before)
            if drew and not fix.may_draw:
                raise InexactError(DRAWS)
            if files is None:
                raise InexactError("building a batch prints, or uses a file that the job has open")
            if self.source.have_changed():
                raise InexactError("building a batch changes the dataset")
            packed = Packed(batch, self.source)
            sizes = list(map(len, packed.buffers))
            yield Built(label, packed.pickled, sizes, files, drew), packed.buffers
        yield StaleError("the sampler's choices depend on training"), []

    def check(self) -> None:
        if self.was_forked_from:
            raise StaleError("the job keeps forking, which hides changes to its arrays")
        if self._context != _context() or self.source.have_changed():
            raise StaleError("training keeps changing what batches are built from")
        if now_ns() > self._checked_ns + MEMORY_POLL_NS:
            self._require_memory(self._worker_bytes)

    def take(self, label: bytes, patience_s: float) -> Tuple[Any, Built]:
        with self.pool.next_result(patience_s) as built:
            if built.key != label:
                raise StaleError("the sampler's choices depend on training")
            if any(isolation.stamp_of(path) != stamp for path, stamp in built.files.items()):
                raise StaleError("the files that batches are built from keep changing")
            return Unpacker(built.pickled, built.sizes, self.pool.read_into).load(), built


def _label(key: Any) -> bytes:
    packed = Packed(key, by_value=True)
    return b"".join([packed.pickled, *packed.buffers])


class ReadAhead(Fix):
    is_safe_online = True
    build: Any = None  # The plain way.

    def install(self) -> None:
        self.workers, self.may_draw = int(self.value), self.loop.plan.online == "numerics"
        self.epoch: Optional[Epoch] = None
        self.batch_bytes = self.restart_ns = self.build_ns = 0
        self.drew = False
        self._audits = self._unaudited = self._early_ends = self._audit_due_ns = 0
        build: Any = fetch._MapDatasetFetcher.fetch
        self.build = build
        if sys.hexversion < 0x03080000 or os.uname().machine not in isolation.SYSTEM_CALLS:
            return self.give_up("it needs Python 3.8, on x86-64 or ARM64")

        @wraps(build)
        def fetch_ahead(fetcher: Any, key: Any) -> Any:
            iterator = self.is_on and self._training_iterator(fetcher)
            return self._fetch(iterator, fetcher, key) if iterator else build(fetcher, key)

        fetch._MapDatasetFetcher.fetch = fetch_ahead  # type: ignore[method-assign]
        patches.on_fork(self._note_fork, lambda: self.turn(False))
        atexit.register(self._finish)
        return None

    def _training_iterator(self, fetcher: Any) -> Any:
        """In a list, since an iterator's truth is its length."""
        watch = self.loop.watch
        if not (watch.active and watch.is_training_thread() and torch.is_grad_enabled()):
            return []
        iterator = self.loop.runtime.loaders.training_iterator()
        is_plain = type(iterator) is dataloader._SingleProcessDataLoaderIter
        # A worker's thread would have neither of these.
        in_mode = _C._is_any_autocast_enabled() or _C._autograd._profiler_enabled()
        return [iterator] * (is_plain and iterator._dataset_fetcher is fetcher and not in_mode)

    def _fetch(self, iterator: Any, fetcher: Any, key: Any) -> Any:
        began_ns, label = now_ns(), self._guarded(self._prepare, iterator[0], key)
        epoch = self.epoch
        if epoch is None:
            return self.build(fetcher, key)
        is_first = not epoch.pool.taken
        if not (is_first or self._audits < FIRST_AUDITS or began_ns > self._audit_due_ns):
            batch = self._guarded(self._take, epoch, label)
            self._unaudited += batch is not _NOTHING
            return self.build(fetcher, key) if batch is _NOTHING else batch
        building_ns = now_ns()
        seeded = generators.seeded(epoch.seed + epoch.pool.taken) if self.may_draw else None
        try:
            with seeded or contextlib.ExitStack():
                own = self.build(fetcher, key)
        except BaseException:
            self._end_epoch()
            raise
        self.build_ns = now_ns() - building_ns
        self._guarded(self._audit, epoch, label, own)
        self._audit_due_ns = now_ns() + REST_PER_AUDIT * (now_ns() - building_ns)
        self.restart_ns = now_ns() - began_ns if is_first else self.restart_ns
        return own

    def _prepare(self, iterator: Any, key: Any) -> bytes:
        if self.epoch is not None and self.epoch.fetcher() is iterator._dataset_fetcher:
            self.epoch.check()
        else:
            self._end_epoch()
            self.stack = self.loop.runtime.loaders.training.built_at
            self.epoch = Epoch(iterator, key, self)
            self._on_end = weakref.finalize(iterator._dataset_fetcher, self._end_epoch)
        return _label(key)

    def _take(self, epoch: Epoch, label: bytes) -> Any:
        batch, built = epoch.take(label, LEAST_PATIENCE_S + PATIENCE * self.build_ns / 1e9)
        self.batch_bytes = max(self.batch_bytes, len(built.pickled) + sum(built.sizes))
        self.drew |= built.drew
        return batch

    def _audit(self, epoch: Epoch, label: bytes, own: Any) -> None:
        """The batch was built here as well. This catches what no other check can see."""
        if not Packed(self._take(epoch, label), by_value=True).equals(Packed(own, by_value=True)):
            doubt = ", so some of the %d used unchecked may have too" % self._unaudited
            raise InexactError("a batch differs in a worker" + doubt * bool(self._unaudited))
        self._audits += 1

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        """After any trouble, what was built ahead is dropped and the job builds its own batch."""
        try:
            return action(*arguments)
        except BaseException as error:
            turns = self.epoch.pool.taken / self.workers if self.epoch else 0
            self._end_epoch()
            if not isinstance(error, Exception) or came_from_signal_handler(error):
                raise
            self._early_ends = self._early_ends + 1 if turns < LEAST_TURNS else 0
            if not isinstance(error, StaleError) or self._early_ends >= MOST_EARLY_ENDS:
                self.give_up(str(error) if isinstance(error, InexactError) else first_line(error))
            return _NOTHING

    def _note_fork(self) -> None:
        if self.epoch is not None and self.epoch.source.buffers.paged_bytes:
            self.epoch.was_forked_from = True

    def _end_epoch(self) -> None:
        epoch, self.epoch = self.epoch, None
        if epoch is not None:
            self._on_end.detach()
            epoch.pool.close()

    def _finish(self) -> None:
        self.turn(False)
        pool.reap()

    def turn(self, on: bool) -> None:
        super().turn(on)
        if not self.is_on:
            self._end_epoch()

    def obstacle(self) -> Optional[str]:
        return None if self._audits else "training does not fetch from a plain DataLoader itself"
