"""The order of examples in a trial that replays training, or that switches the size of batches.

The job keeps the length of its epochs, and the examples run on from one into the next.
"""

import itertools
from typing import Any, Iterator, List, Optional

from torch.utils.data import BatchSampler

from ...adapters.pytorch.identity import length_of
from .epochs import Indices, index_option, set_option

MOST_RECORDED = 2000000


class _Draws:
    """The job's own sampler, drawn on from block to block. A replay goes back to what it gave."""

    def __init__(self, sampler: Any) -> None:
        self.position: Optional[int] = None
        self.batch_size = getattr(sampler, "batch_size", None)
        self._sampler = sampler
        self._new = _endless(sampler)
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


def _endless(sampler: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(sampler))


class ReplayOrder:
    def __init__(self) -> None:
        self.is_on = False  # Once it is, for good: the job's own order has been left.
        self.first_batch: Optional[int] = None  # Of the replay in progress.
        self.dataset: Any = None
        self._key: Any = None

    def substitute(self, loader: Any) -> None:
        """Have a copy of the training loader take its examples from the recorded draws."""
        option = index_option(loader)
        sampler = getattr(loader, option)
        is_batched = type(sampler) is BatchSampler
        if loader.dataset is not self.dataset:
            self.dataset, self._key = loader.dataset, None
            self._draws = _Draws(sampler.sampler if is_batched else sampler)
            self._draws_in_batch = sampler.batch_size if is_batched else 1
        ours: Any = self._draws
        if is_batched:
            ours = BatchSampler(ours, sampler.batch_size, sampler.drop_last)
        set_option(loader, option, ours)

    def indices_for(self, loader: Any, key: Any) -> Indices:
        """Return the endless batches of a loader given to `substitute`, anew for each `key`."""
        if key != self._key:
            first = self.first_batch
            self._draws.position = None if first is None else first * self._draws_in_batch
            self._key, self._indices = key, Indices(_endless(getattr(loader, index_option(loader))))
        return self._indices
