"""The order of examples in a trial that replays training, or that switches the size of batches.

The job keeps the length of its epochs, and the examples run on from one into the next.
"""

import itertools
import random
from typing import Any, Iterator, List, Optional, Set

from torch.utils.data import BatchSampler

from ...adapters.pytorch.identity import length_of
from ...plan import Block
from ..cache import POOL_EXAMPLES
from .epochs import Indices, index_option, set_option

MOST_RECORDED, MOST_HELD = 2000000, 65536


class _Draws:
    """The job's own sampler, drawn on from block to block. A replay goes back to what it gave."""

    def __init__(self, sampler: Any) -> None:
        self.position: Optional[int] = None
        self.set_aside: Set[int] = set()
        self.batch_size = getattr(sampler, "batch_size", None)
        self.sampler = sampler
        self._new = _endless(sampler)
        self._recorded: List[Any] = []
        self._is_pooled = False

    def pool(self) -> None:
        """Go round a few examples from now on, but in replays."""
        if not self._is_pooled:
            first = next(self._new)
            count = max(POOL_EXAMPLES // (len(first) if _is_batch(first) else 1), 2)
            self._pool = itertools.cycle([first, *itertools.islice(self._new, count - 1)])
            self._is_pooled = True

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._kept(), length_of(self.sampler))

    def _kept(self) -> Iterator[Any]:
        while True:
            draw = self.draw()
            if self.set_aside and _is_batch(draw):
                yield [each for each in draw if each not in self.set_aside] or draw
            elif not (isinstance(draw, int) and draw in self.set_aside):
                yield draw

    def draw(self) -> Any:
        if self.position is None and self._is_pooled:
            return next(self._pool)
        if self.position is None or self.position >= MOST_RECORDED:
            return next(self._new)
        while len(self._recorded) <= self.position:
            self._recorded.append(next(self._new))
        self.position += 1
        return self._recorded[self.position - 1]


def _is_batch(draw: Any) -> bool:
    return isinstance(draw, list) and all(isinstance(each, int) for each in draw)


def _endless(sampler: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(sampler))


class ReplayOrder:
    def __init__(self) -> None:
        self.is_on = False  # Once it is, for good: the job's own order has been left.
        self.replay: Optional[Block] = None  # That is in progress.
        self.gives_held = False  # Whether the latest batches are of the examples set aside.
        self.is_pooled = False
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
        if self.is_pooled:
            self._draws.pool()
        ours: Any = self._draws
        if is_batched:
            ours = BatchSampler(ours, sampler.batch_size, sampler.drop_last)
        set_option(loader, option, ours)

    def indices_for(self, loader: Any, key: Any) -> Indices:
        """Return the endless batches of a loader given to `substitute`, anew for each `key`."""
        if key != self._key:
            replay, draws = self.replay, self._draws
            held = self._choose(replay.held_examples) if replay else []
            draws.position = replay.first_batch * self._draws_in_batch if replay else None
            draws.set_aside = set(held)
            batches = _endless(getattr(loader, index_option(loader)))
            if replay and replay.replay == "held" and held:
                batches = self._held_batches(held, batches, loader.batch_sampler)
            self._key, self._indices = key, Indices(batches)
        return self._indices

    def _choose(self, count: int) -> List[int]:
        """Return the examples to set aside. They are the same in every start, and on every rank."""
        among = getattr(self._draws.sampler, "indices", range(length_of(self.dataset) or 0))
        if not 0 < count < len(among) / 2:
            return []
        # So that fewer of them are the first of more.
        places = random.Random(0).sample(range(len(among)), min(MOST_HELD, len(among) // 2))
        return [int(among[each]) for each in places[:count]]

    def _held_batches(self, held: List[int], usual: Iterator[Any], sampler: Any) -> Iterator[Any]:
        """Go round the held examples, so that any run of batches that is as long covers them."""
        first, examples = next(usual), itertools.cycle(held)
        self.gives_held = _is_batch(first) or isinstance(first, int)
        if not _is_batch(first):
            return examples if self.gives_held else usual
        size = getattr(sampler, "batch_size", None) or len(first)
        return (list(itertools.islice(examples, size)) for _ in itertools.count())
