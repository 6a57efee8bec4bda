"""Orders examples so that each batch holds similar lengths."""

import itertools
import random
from typing import Iterable, Iterator, Sequence

# Sorting within a pool, not the whole epoch, keeps the batches different each time.
BATCHES_IN_POOL = 50


def bucketed(
    order: Iterable[int], lengths: Sequence[int], batch_size: int, rng: random.Random
) -> Iterator[int]:
    """Reorder the examples so that cutting them every `batch_size` gives little padding."""
    remaining = iter(order)
    while True:
        pool = list(itertools.islice(remaining, BATCHES_IN_POOL * batch_size))
        if not pool:
            return
        # The short last batch is set aside unsorted, or drop_last would always drop the longest.
        whole = len(pool) - len(pool) % batch_size
        by_length = sorted(pool[:whole], key=lengths.__getitem__)
        batches = [by_length[start : start + batch_size] for start in range(0, whole, batch_size)]
        rng.shuffle(batches)
        yield from itertools.chain(*batches, pool[whole:])
