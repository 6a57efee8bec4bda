"""Judges the cache as the user's run will meet it: from the second epoch, and as far as it fits."""

import math

from whyidle.fixes import FIXES
from whyidle.model.plan import Setup
from whyidle.probe.fixes.cache import POOL_EXAMPLES
from whyidle.tune.examination import Entry
from whyidle.tune.measurement import Measurement
from whyidle.tune.proof import Pair

FEWEST_EPOCHS = 1.5  # That repay the filling.
LEAST_WAITING_SHARE = 0.25


def fills_first(setup: Setup) -> bool:
    return any(FIXES[name].fills_first for name in setup.fixes)


def filling_calls(plain: Measurement) -> int:
    """Return the calls in which a trial meets all the examples that it then goes round."""
    samples = plain.work.samples / plain.result.timed.calls / plain.result.world_size
    return math.ceil(POOL_EXAMPLES / samples) + calls_ahead(plain) if samples else 0


def calls_ahead(plain: Measurement) -> int:
    """Return for how many calls the workers may have batches that were made before a switch."""
    batches = 2 * plain.loader.workers if plain.loader else 0
    return math.ceil(batches / plain.result.batches_per_step)


def draining_calls(plain: Measurement) -> int:
    """Return how many steps use up the batches that workers prefetched with the cache on."""
    waiting_share = plain.result.timed.input_ns / plain.result.took_ns
    return 1 + math.ceil(calls_ahead(plain) / max(waiting_share, LEAST_WAITING_SHARE))


def _share_that_fits(entry: Entry) -> float:
    latest = entry.latest
    capacity = latest.result.cache_capacity if latest and fills_first(entry.change) else None
    examples = latest.loader.examples if latest and latest.loader else None
    return min(capacity / examples, 1) if capacity and examples else 1


def for_all_examples(entry: Entry, pairs: list[Pair]) -> list[Pair]:
    """Reduce the pairs' gain to the share of the data set that the cache has room for."""
    share = _share_that_fits(entry)
    return [
        each._replace(
            seconds=share * each.seconds + (1 - share) * each.plain_s * each.work / each.plain_work
        )
        for each in pairs
    ]


def first_epoch_s(entry: Entry) -> float:
    """Return how much longer the first epoch's steps take, which decode and store each example."""
    plain, latest = entry.screening[0][0], entry.latest
    if not (latest and plain.loader and plain.epoch_steps):
        return 0
    storing_s = plain.result.samples * latest.result.storing_ns / 1e9 / max(plain.loader.workers, 1)
    step_s = entry.plain_call_s - entry.call_s + storing_s
    return step_s * plain.epoch_steps * _share_that_fits(entry)
