"""Builds batches ahead in forked workers, and leaves them bit for bit as they would be.

The job's own sampler still chooses each batch when it always did. Workers get a guess at the next
ones, and their batch is used only if nothing says that it could differ.
"""

import contextlib
import functools
import itertools
import os
import weakref
from typing import Any, Callable, Dict, Iterable, Iterator, NamedTuple, Optional, Tuple

import torch

from ...adapters.pytorch import generators
from ...core import heap
from ...core.clock import now_ns
from ...core.fix import first_line
from ...core.hooks import came_from_signal_handler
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


def collate_in_private_memory() -> None:
    """Beneath a loader's worker, torch would make each batch a file in /dev/shm."""
    storage: Any = torch.UntypedStorage
    storage._new_shared = classmethod(lambda kind, size, **_options: kind(size))


def reason_for(error: BaseException) -> str:
    return str(error) if isinstance(error, InexactError) else first_line(error)


def process_context() -> Tuple[Any, ...]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.get_default_dtype(), torch.get_num_threads(), deterministic, os.getcwd()


class Epoch:
    """The workers for what is left of one iterator."""

    def __init__(self, fetcher: Any, keys: Iterable[Any], owner: "Prebuilder") -> None:
        self.fetcher = weakref.ref(fetcher)
        self.source = Dependencies((fetcher.dataset, fetcher.collate_fn), inspect_tensor, ATOMS)
        self.seed = int.from_bytes(os.urandom(6), "little")
        self._context, self._checked_ns = process_context(), 0
        self._worker_bytes = WORKER_BYTES + (pool.DEPTH + 2) * owner.batch_bytes
        # The workers keep a copy of whatever the job writes to from here on.
        copied_bytes = heap.private_bytes() - self.source.buffers.paged_bytes
        self._require_memory(
            copied_bytes + owner.workers * (self._worker_bytes + self.source.size_bytes)
        )
        work = functools.partial(self._work, fetcher, keys, generators.states(), owner)
        self.pool = pool.Pool(owner.workers, work)
        self.source.follow_forks()

    def _require_memory(self, wanted_bytes: int) -> None:
        self._checked_ns = now_ns()
        if heap.available_bytes() < LEAST_FREE_BYTES + wanted_bytes:
            raise InexactError("the job has too little memory to spare for workers")

    def _work(
        self, fetcher: Any, keys: Any, states: Any, owner: "Prebuilder", place: int, guard: Any
    ) -> Iterator[pool.Result]:
        generators.restore(states)  # A fork reseeds Python's.
        collate_in_private_memory()
        _C.set_num_threads(1 if owner.may_draw else self._context[1])
        for number, key in itertools.islice(enumerate(keys), place, None, owner.workers):
            label = _label(key)
            # With other states than the job's, so that even a draw that is undone shows.
            with generators.seeded(self.seed + number) as before:
                guard.begin()
                batch = owner.build(fetcher, key)
                files, drew = guard.end(), generators.have_drawn_since(before)
            if drew and not owner.may_draw:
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
        if self._context != process_context() or self.source.have_changed():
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
    return Packed(key, by_value=True).to_bytes()


class Prebuilder:
    """Stands in for a fetcher's `build`, in the training process or in a worker of the loader."""

    def __init__(self, build: Any, may_draw: bool, give_up: Callable[[str], None]) -> None:
        self.build, self.may_draw, self._give_up = build, may_draw, give_up
        self.workers = 0
        self.epoch: Optional[Epoch] = None
        self.batch_bytes = self.restart_ns = self.build_ns = self.audits = 0
        self.drew = False
        self._unaudited = self._early_ends = self._audit_due_ns = 0

    def fetch(self, fetcher: Any, key: Any, later_keys: Iterable[Any]) -> Any:
        """Only a forked copy of `later_keys` is read."""
        began_ns, label = now_ns(), self._guarded(self._prepare, fetcher, key, later_keys)
        epoch = self.epoch
        if epoch is None:
            return self.build(fetcher, key)
        is_first = not epoch.pool.taken
        if not (is_first or self.audits < FIRST_AUDITS or began_ns > self._audit_due_ns):
            batch = self._guarded(self._take, epoch, label)
            self._unaudited += batch is not _NOTHING
            return self.build(fetcher, key) if batch is _NOTHING else batch
        building_ns = now_ns()
        seeded = generators.seeded(epoch.seed + epoch.pool.taken) if self.may_draw else None
        try:
            with seeded or contextlib.ExitStack():
                own = self.build(fetcher, key)
        except BaseException:
            self.end_epoch()
            raise
        self.build_ns = now_ns() - building_ns
        self._guarded(self._audit, epoch, label, own)
        self._audit_due_ns = now_ns() + REST_PER_AUDIT * (now_ns() - building_ns)
        self.restart_ns = now_ns() - began_ns if is_first else self.restart_ns
        return own

    def _prepare(self, fetcher: Any, key: Any, later_keys: Iterable[Any]) -> bytes:
        if self.epoch is not None and self.epoch.fetcher() is fetcher:
            self.epoch.check()
        else:
            self.end_epoch()
            self.epoch = Epoch(fetcher, itertools.chain([key], later_keys), self)
            self._on_end = weakref.finalize(fetcher, self.end_epoch)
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
        self.audits += 1

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        """After any trouble, what was built ahead is dropped and the job builds its own batch."""
        try:
            return action(*arguments)
        except BaseException as error:
            turns = self.epoch.pool.taken / self.workers if self.epoch else 0
            self.end_epoch()
            if not isinstance(error, Exception) or came_from_signal_handler(error):
                raise
            self._early_ends = self._early_ends + 1 if turns < LEAST_TURNS else 0
            if not isinstance(error, StaleError) or self._early_ends >= MOST_EARLY_ENDS:
                self._give_up(reason_for(error))
            return _NOTHING

    def end_epoch(self) -> None:
        epoch, self.epoch = self.epoch, None
        if epoch is not None:
            self._on_end.detach()
            epoch.pool.close()
