"""Whether a trial still reads the right data, and how far its batches are from the plain job's.

`plain` and `twin` are two runs without the fix. What differs between those is no fault of a fix.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from whyidle.model.trial import BatchRead
from whyidle.model.tuning import Risk
from whyidle.tune import outputs
from whyidle.tune.measurement import Measurement

MOST_WRONG_SHARE = 0.02
SAME_SIZE = 0.05
SAME_FIRST_LOSS = 0.02


def data_fault(plain: Measurement, twin: Measurement, trial: Measurement) -> str | None:
    before, after = plain.loader, trial.loader
    if plain.result.graph_runtime:
        has_workers = any(fix.name == "workers" for fix in trial.result.fixes)
        return _graph_fault(plain, twin, trial) if has_workers else None
    if before is None or after is None or not after.workers:
        return None
    if after.workers == before.workers:
        return None
    if before.workers < 2 <= after.workers:
        if any(read.shares_file for read in trial.facts.reads):
            return "the workers share one open file and corrupt each other's reads; open it in each"
        if after.streams and _repeats_stream(plain.facts.reads, trial.facts.reads):
            return "the dataset does not split its stream by worker, so each one duplicates it"
        if not after.streams and _ignores_keys(plain.facts.reads, trial.facts.reads):
            return "the dataset keeps its own place, so every worker reads the same samples"
    if _repeats_draws(trial.facts.reads) and not _repeats_draws(plain.facts.reads):
        return "each worker gets a copy of the dataset's random generator, and repeats its draws"
    if not after.streams and (share := _changed_share(plain, twin, trial)) > MOST_WRONG_SHARE:
        return f"{share:.0%} of the samples read by workers differ from those read without the fix"
    return None


def _graph_fault(plain: Measurement, twin: Measurement, trial: Measurement) -> str | None:
    """Parallel input keeps its order, so only random draws can rightly change its batches."""
    if plain.facts.draws or not same_batch_size(plain, trial):
        return None
    seen = [each.facts.batches for each in (plain, twin, trial)]
    if all(seen) and _agree(seen[0], seen[1]) and not _agree(seen[0], seen[2]):
        return "its batches differ from those without the fix, as when threads share an open file"
    return None


def measured_risk(plain: Measurement, twin: Measurement, trial: Measurement, flags: bool) -> Risk:
    """`flags` says that the change was to the job's own flags, which may mean anything."""
    if not same_batch_size(plain, trial):
        return "optimisation"
    same_loader = plain.loader == trial.loader
    if flags and same_loader and _changed_share(plain, twin, trial) > MOST_WRONG_SHARE:
        return "optimisation"
    same_data = same_batches(plain, trial)
    if flags and not batches_differ(plain, trial) and len(plain.losses) and len(trial.losses):
        wobble = abs(plain.losses[0] - twin.losses[0]) if len(twin.losses) else 0
        if not np.isclose(trial.losses[0], plain.losses[0], SAME_FIRST_LOSS, 3 * wobble):
            return "optimisation"
    # The check itself made random augmentation agree. In a real run, workers draw their own.
    draws = any(read.seed is not None or read.own_generator for read in trial.facts.reads)
    if (not same_loader and draws) or _shifts_draws(plain, trial):
        return "numerics"
    if batches_differ(plain, trial) and not (same_loader and batches_differ(plain, twin)):
        return "numerics"
    if outputs.are_comparable(plain, trial) and outputs.are_identical(plain, twin):
        return "exact" if outputs.are_identical(plain, trial) else "numerics"
    if _agree(list(plain.losses), list(twin.losses)):
        return "exact" if _agree(list(plain.losses), list(trial.losses)) else "numerics"
    # The arithmetic does not repeat, as on most GPUs, so the batches are the only evidence.
    return "exact" if same_data and not flags else "numerics"


def _shifts_draws(plain: Measurement, trial: Measurement) -> bool:
    """Workers that last take no new seed for an epoch, which shifts every later draw."""
    before, after = plain.loader, trial.loader
    if not (before and after and after.identity) or before.persistent == after.persistent:
        return False
    return after.identity.shuffled or plain.facts.draws


def same_batch_size(plain: Measurement, trial: Measurement) -> bool:
    sizes = [each.loader.batch_size if each.loader else None for each in (plain, trial)]
    first = [
        float(np.median([size[0] for size in each.facts.sizes[:8]] or 0)) for each in (plain, trial)
    ]
    if trial.result.batches_per_step != plain.result.batches_per_step and min(first) > 0:
        sizes = [None, None]  # Only the samples in an update matter.
    return sizes[0] == sizes[1] and abs(first[0] - first[1]) <= SAME_SIZE * abs(first[0])


def same_batches(plain: Measurement, trial: Measurement) -> bool:
    """Whether both runs' batches were read, by value, and are the same."""
    return None not in plain.facts.batches and _agree(plain.facts.batches, trial.facts.batches)


def batches_differ(plain: Measurement, trial: Measurement) -> bool:
    pairs = zip(plain.facts.batches, trial.facts.batches, strict=False)
    return any(one != other for one, other in pairs)


def _agree(first: Sequence[float | None], second: Sequence[float | None]) -> bool:
    pairs = list(zip(first, second, strict=False))
    return bool(pairs) and all(one == other for one, other in pairs)


def _checksums(reads: list[BatchRead]) -> dict[tuple[int, int | None], set[int]]:
    checksums = defaultdict(set)
    for read in reads:
        for key, checksum in read.samples or ():
            checksums[key, read.seed].add(checksum)
    return checksums


def _changed_share(plain: Measurement, twin: Measurement, trial: Measurement) -> float:
    if any(read.own_generator for read in plain.facts.reads) or (
        plain.loader and plain.loader.streams
    ):
        return 0
    first, second, tried = (_checksums(each.facts.reads) for each in (plain, twin, trial))
    stable = [key for key in first if len(first[key]) == 1 and first[key] == second.get(key)]
    compared = [key for key in stable if key in tried]
    return sum(not first[key] <= tried[key] for key in compared) / max(len(compared), 1)


def _repeats_draws(reads: list[BatchRead]) -> bool:
    starts = {(read.own_generator, read.pid) for read in reads if read.worker is not None}
    return any(count > 1 for count in Counter(state for state, _ in starts if state).values())


def _ignores_keys(plain: list[BatchRead], trial: list[BatchRead]) -> bool:
    firsts = list({read.worker: read for read in reversed(trial) if read.samples}.values())
    contents = {frozenset(checksum for _, checksum in read.samples or ()) for read in firsts}
    return len(contents) == 1 < len(firsts) and _repeated_share(plain[:2]) < 0.25


def _repeats_stream(plain: list[BatchRead], trial: list[BatchRead]) -> bool:
    # Shuffling or augmenting hides the repeats, but a stream that never asks cannot be split.
    if not any(read.asked_for_id for read in trial):
        return True
    first_pids: dict[int | None, int] = {}
    for read in sorted(trial, key=lambda read: read.pid):
        first_pids.setdefault(read.worker, read.pid)
    first_epoch = [read for read in trial if first_pids[read.worker] == read.pid]
    return _repeated_share(first_epoch) > _repeated_share(plain[: len(first_epoch) // 4]) + 0.25


def _repeated_share(reads: list[BatchRead]) -> float:
    checksums = [checksum for read in reads for _, checksum in read.samples or ()]
    return 1 - len(set(checksums)) / len(checksums) if checksums else 0
