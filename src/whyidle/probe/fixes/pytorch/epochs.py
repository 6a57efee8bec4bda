"""One pass over a DataLoader, which can change its workers midway and miss no batch."""

import contextlib
import inspect
import itertools
import weakref
from collections import deque
from typing import Any, Callable, Deque, Iterator, Optional

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...core.transparent import hide_frames


def can_copy(loader: Any) -> bool:
    """Whether a plain DataLoader would read alike. A subclass may have properties for options."""
    used = {*dir(DataLoader), *inspect.signature(DataLoader.__init__).parameters}
    own = [vars(kind) for kind in type(loader).__mro__ if kind not in DataLoader.__mro__]
    return not any(isinstance(each.get(name), property) for each in own for name in used)


def copy_of(loader: Any) -> Any:
    """Return a plain DataLoader with the same options, and no workers of its own."""
    twin = object.__new__(DataLoader)
    vars(twin).update(vars(loader), _iterator=None)
    return twin


def set_option(loader: Any, name: str, value: Any) -> bool:
    """Set an option, even one that DataLoader fixes once it is built. Return whether it changed."""
    before = getattr(loader, name, None)
    object.__setattr__(loader, name, value)
    return bool(before != value)


def index_option(loader: Any) -> str:
    """Return the name of the option whose sampler gives one item for each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


class Indices:
    """Draws each batch's indices from a sampler, and keeps them until that batch is delivered."""

    def __init__(self, sampler: Any) -> None:
        self.undelivered: Deque[Any] = deque()
        self.has_failed = False
        self.is_under_way = False  # Until then, each reader starts the sampler anew, as torch does.
        self._sampler = sampler
        self._undrawn: Optional[Iterator[Any]] = None

    def read(self) -> Iterator[Any]:
        if self._undrawn is None or not self.is_under_way:
            self._undrawn = iter(self._sampler)
        return itertools.chain(list(self.undelivered), self._draw(self._undrawn))

    def _draw(self, undrawn: Iterator[Any]) -> Iterator[Any]:
        try:
            for indices in undrawn:
                self.undelivered.append(indices)
                yield indices
        except Exception as error:
            self.has_failed = True
            hide_frames(error)
            raise

    def skip(self) -> Iterator[Any]:
        for indices in self.read():
            self.note_delivery()
            yield indices

    def note_delivery(self) -> None:
        with contextlib.suppress(IndexError):
            self.undelivered.popleft()


class _Sampler:
    """Gives a reader's loader the indices of whichever epoch it reads for."""

    indices: Indices
    most: Optional[int] = None

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.indices.read(), self.most)


class Reader:
    """Builds batches with torch's own iterator, for one set of fixes.

    One with persistent workers is kept where torch keeps its own, as the job's `loader._iterator`.
    """

    def __init__(self, loader: Any, key: Any, has_fixes: bool) -> None:
        self.key = key  # The fixes, and whatever else calls for new workers when it changes.
        self.is_persistent = bool(loader.num_workers and loader.persistent_workers)
        self.can_hand_over = getattr(loader, "in_order", True)  # To another reader, in mid-epoch.
        self.iterator: Any = None
        self.starting_ns = 0  # What its start took, until its first batch has come.
        self.epoch: Callable[[], Optional[Epoch]] = lambda: None  # That it reads for.
        self._loader, self._sampler = copy_of(loader), _Sampler()
        set_option(self._loader, index_option(loader), self._sampler)
        if has_fixes:  # torch's warning of too many workers would be about a choice of ours.
            self._loader.check_worker_number_rationality = bool

    def start(self, epoch: "Epoch", most: Optional[int], generator: Any) -> None:
        """Begin to read the epoch's next batches. New workers take their seed from `generator`."""
        self._sampler.indices, self._sampler.most = epoch.indices, most
        self.epoch, self._loader.generator = weakref.ref(epoch), generator
        try:
            self.iterator = iter(self._loader)
        finally:
            epoch.indices.is_under_way = True

    def outlive_workers(self) -> None:
        """Have a worker's death raise at the next fetch, and not at whatever line the job is on."""
        if getattr(self.iterator, "_worker_pids_set", False):
            torch._C._remove_worker_pids(id(self.iterator))
            self.iterator._worker_pids_set = False

    def _shutdown_workers(self) -> None:
        # Named as torch's is, since jobs call this on `loader._iterator`.
        iterator, self.iterator, self._loader._iterator = self.iterator, None, None
        with contextlib.suppress(AttributeError):  # It has no workers.
            iterator._shutdown_workers()

    close = _shutdown_workers

    def __reduce__(self) -> Any:
        return type(None), ()


class Epoch:
    """The iterator that the job gets. The batch source gives it a reader, and may change that."""

    def __init__(
        self, begin: Callable[["Epoch", Any], None], next_batch: Callable[["Epoch"], Any]
    ) -> None:
        self.reader: Optional[Reader] = None
        self.begin, self.next_batch = begin, next_batch

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        # torch calls this to begin a later epoch of a loader with persistent workers.
        self.begin(self, loader)

    def rewind(self, loader: Any, trains: bool) -> None:
        self.plain = copy_of(loader)  # The job may drop its loader before the epoch is over.
        self.job_loader = weakref.ref(loader)
        self.indices = Indices(getattr(loader, index_option(loader)))
        self.streams = isinstance(loader.dataset, IterableDataset)
        self.trains, self.delivered, self.workers = trains, 0, 0
        self.is_over = self.is_superseded = False
        self.length: Optional[int] = None  # Read only where a trial must keep to it.

    @property
    def can_resume(self) -> bool:
        """Whether another reader could go on from just where this one is."""
        return not self.streams and (self.reader is None or self.reader.can_hand_over)

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> Any:
        return self.next_batch(self)

    def __len__(self) -> int:
        return len(getattr(self.plain, index_option(self.plain)))

    def __getattr__(self, name: str) -> Any:
        reader = vars(self).get("reader")
        return getattr(reader and reader.iterator, name)

    @property
    def _sampler_iter(self) -> Any:
        """The indices to come. A job that resumes may skip batches by taking some."""
        assert self.reader is not None
        if self.plain.num_workers or self.streams:
            self.reader.can_hand_over = False  # Those that it takes are never delivered.
            return self.reader.iterator._sampler_iter
        self.reader.close()  # Added workers have drawn ahead.
        return self.indices.skip()

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") and self.reader is not None:
            self.reader.can_hand_over = False
            setattr(self.reader.iterator, name, value)
        else:
            vars(self)[name] = value

    @property
    def _num_yielded(self) -> int:
        return self.delivered

    def __getstate__(self) -> Any:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")
