"""Judges the cache as the user's run will meet it: from the second epoch, and as far as it fits."""

import math

from whyidle.probe.fixes.cache import POOL_EXAMPLES
from whyidle.tune.examination import Entry
from whyidle.tune.measurement import Measurement
from whyidle.tune.proof import Pair


def is_cache(entry: Entry) -> bool:
    return "cache" in entry.change.fixes


def filling_calls(plain: Measurement) -> int:
    """Return the calls in which a trial meets all the examples that it then goes round."""
    samples = plain.work.samples / plain.result.timed.calls / plain.result.world_size
    ahead = 2 * plain.loader.workers if plain.loader else 0
    return math.ceil(POOL_EXAMPLES / samples) + ahead if samples else 0


def for_all_examples(entry: Entry, pairs: list[Pair]) -> list[Pair]:
    """Give the examples that would not fit the plain job's pace."""
    latest = entry.latest
    capacity = latest.result.cache_capacity if latest and is_cache(entry) else None
    if not (capacity and latest and latest.loader and latest.loader.examples):
        return pairs
    share = min(capacity / latest.loader.examples, 1)
    return [
        each._replace(
            seconds=share * each.seconds + (1 - share) * each.plain_s * each.work / each.plain_work
        )
        for each in pairs
    ]


def first_epoch_s(entry: Entry, speedup: float) -> float | None:
    """Return how much longer the first epoch takes than the later ones."""
    result = entry.screening[0][0].result
    if not (result.loader and result.loader.epoch_batches):
        return None
    steps = result.loader.epoch_batches / result.batches_per_step
    return round(steps * entry.plain_call_s * (1 - 1 / speedup), 1)
