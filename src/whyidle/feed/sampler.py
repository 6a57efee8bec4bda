"""Batches by a budget of tokens."""

import itertools
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whyidle.feed import checks
from whyidle.probe.fixes import token_batches

T = TypeVar("T")
STATE_VERSION = 1


class TokenBatchSampler:
    """Yields lists of indices, such that each padded batch holds at most `max_tokens` positions.

    The budget is for each rank, and for each side of a translation. Every example appears once an
    epoch, on one rank, and every rank takes the same number of steps. Each pass is a new epoch,
    unless `set_epoch` names one.

    Args:
        lengths: One for each example, or a pair of source and target lengths.
        max_tokens: The most that the number of examples times their padded length may be.
        rank, num_replicas: By default from torch.distributed, or from RANK and WORLD_SIZE.
        target_lengths: The other way to give pairs.
        boundaries: The longest length in each bucket. By default, like lengths go together.
        pad_to_multiple: Lengths count as rounded up to this, which leaves few shapes.
        max_examples: A limit on each batch beside the budget.
        shuffle, seed: The seed must be the same on every rank.
        too_long: What becomes of an example over the budget: an "error", a batch "alone" or a
            "skip". The last two warn, and list the indices in the attribute `too_long`.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int = 4096,
        rank: int | None = None,
        num_replicas: int | None = None,
        *,
        target_lengths: ArrayLike | None = None,
        boundaries: Sequence[int] | None = None,
        pad_to_multiple: int = 1,
        max_examples: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        too_long: checks.TooLong = "error",
    ) -> None:
        self._budget = checks.budget_of(max_tokens, max_examples, pad_to_multiple, boundaries)
        self._lengths = checks.lengths_of(lengths, target_lengths)
        self.rank, self.num_replicas = checks.place_among_ranks(rank, num_replicas)
        self.too_long: list[int] = checks.find_too_long(
            self._lengths, self._budget, too_long
        ).tolist()
        self._skipped = self.too_long if too_long == "skip" else []
        kept = len(self._lengths) - len(self._skipped)
        if kept < self.num_replicas:
            raise ValueError(
                f"{kept} examples fit max_tokens={max_tokens}, too few for {self.num_replicas} "
                f"ranks."
            )
        self._seed = checks.whole("seed", seed, 0) if shuffle else None
        self.epoch = 0
        self._position = 0  # How many of this epoch's batches have been given out.
        self._begun = self._resuming = False
        self._planned: tuple[int, token_batches.Batches] | None = None
        _warn_of_repeats(self._plan())

    def _plan(self) -> token_batches.Batches:
        if self._planned is None or self._planned[0] != self.epoch:
            self._planned, rng = None, _generator(self._seed, self.epoch)
            order = np.delete(np.arange(len(self._lengths)), self._skipped)
            if rng is not None:
                rng.shuffle(order)
            plan = token_batches.plan(self._lengths, order, self._budget, self.num_replicas, rng)
            self._planned = self.epoch, plan
        return self._planned[1]

    def __len__(self) -> int:
        """The steps of a whole epoch, which are as many in each."""
        return len(self._plan().starts)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since a DataLoader with workers makes an iterator that it never uses.
        if self._begun:
            self.epoch, self._position = self.epoch + 1, 0
        self._begun, self._resuming = True, False
        plan = self._plan()
        for step in range(self._position, len(plan.starts)):
            self._position = step + 1
            yield plan.batch(step, self.rank)

    def set_epoch(self, epoch: int) -> None:
        """A state that was just loaded keeps its place, if it is in this epoch."""
        if not (self._resuming and epoch == self.epoch):
            self.epoch, self._position = checks.whole("epoch", epoch, 0), 0
        self._begun = False

    def state_dict(self, batches_done: int | None = None) -> dict[str, int]:
        """Workers and `Prefetch` read ahead. With those, say how many of this epoch's are done."""
        done = (
            self._position
            if batches_done is None
            else checks.whole("batches_done", batches_done, 0)
        )
        if done > len(self):
            raise ValueError(f"batches_done is {done}, but an epoch has {len(self)} batches.")
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "batches_done": done,
            **self._identity(),
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass begins where the state was taken. One rank's state serves for all."""
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                "This is not a TokenBatchSampler's state, or it is of a later whyidle."
            )
        differing = [name for name, value in self._identity().items() if state.get(name) != value]
        if differing:
            raise ValueError(f"The state is of a sampler with other {' and '.join(differing)}.")
        self.epoch, self._position, self._resuming = state["epoch"], state["batches_done"], True
        self._begun = self._position >= len(self)

    def _identity(self) -> dict[str, int]:
        buckets = (*self._budget[1:], len(self._skipped))
        return {
            "lengths": zlib.crc32(self._lengths.astype("<i4").tobytes()),
            "max_tokens": self._budget.max_tokens,
            "buckets": zlib.crc32(repr(buckets).encode()),
            "num_replicas": self.num_replicas,
            "seed": -1 if self._seed is None else self._seed,
        }

    def pad(self, rows: Sequence[Sequence[int]], value: int = 0) -> NDArray[np.int64]:
        """The rows as one array, as wide as the budget counted them."""
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        real = np.arange(self._budget.widths(lengths).max()) < lengths[:, None]
        padded = np.full(real.shape, value, dtype=np.int64)
        padded[real] = np.concatenate(rows)
        return padded

    @staticmethod
    def stream(
        examples: Iterable[T],
        max_tokens: int = 4096,
        rank: int | None = None,
        num_replicas: int | None = None,
        *,
        length: Callable[[Any], int | tuple[int, int]] = len,
        pool_size: int = 20_000,
        boundaries: Sequence[int] | None = None,
        pad_to_multiple: int = 1,
        max_examples: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        too_long: checks.TooLong = "error",
    ) -> Iterator[list[T]]:
        """Yields lists of examples from a stream, sorting `pool_size` of them at a time.

        Every rank must read the same stream, and gets its own share. For one that is already
        split, pass `num_replicas=1`.
        """
        budget = checks.budget_of(max_tokens, max_examples, pad_to_multiple, boundaries)
        own, ranks = checks.place_among_ranks(rank, num_replicas)
        size, rng = (
            checks.whole("pool_size", pool_size, ranks),
            _generator(seed if shuffle else None, 0),
        )

        def batches() -> Iterator[list[T]]:
            source, read = iter(examples), 0
            held = list(itertools.islice(source, ranks))
            if not held:
                raise ValueError("The stream is empty: there are no examples to batch.")
            while held:
                pool = [*held, *itertools.islice(source, size)]
                # So many are held back that the last pool has one for every rank.
                held = list(itertools.islice(source, ranks))
                if len(held) < ranks:
                    pool, held = pool + held, []
                lengths = checks.lengths_of([length(each) for each in pool])
                over = checks.find_too_long(lengths, budget, too_long, read)
                order = np.delete(np.arange(len(pool)), over if too_long == "skip" else [])
                order, read = order if rng is None else rng.permutation(order), read + len(pool)
                plan = (
                    token_batches.plan(lengths, order, budget, ranks, rng) if len(order) else None
                )
                if plan and held and _repeats(plan):
                    order, rest = np.split(order, [len(order) - len(order) % ranks])
                    held, read = [*(pool[index] for index in rest), *held], read - len(rest)
                    plan = (
                        token_batches.plan(lengths, order, budget, ranks, rng)
                        if len(order)
                        else None
                    )
                if plan:
                    _warn_of_repeats(plan)
                    for step in range(len(plan.starts)):
                        yield [pool[index] for index in plan.batch(step, own)]

        return batches()


def _repeats(plan: token_batches.Batches) -> int:
    return int((plan.ends - plan.starts).sum()) - len(plan.order)


def _warn_of_repeats(plan: token_batches.Batches) -> None:
    if _repeats(plan):
        warnings.warn(
            f"Each batch holds one example, and {len(plan.order):,} do not divide among "
            f"{plan.starts.shape[1]} ranks, so {_repeats(plan)} are repeated.",
            stacklevel=3,
        )


def _generator(seed: int | None, epoch: int) -> np.random.RandomState | None:
    """NumPy promises that this kind never changes what it draws."""
    return None if seed is None else np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch])
