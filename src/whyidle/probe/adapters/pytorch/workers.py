"""Samples the first few loader workers, to find the line that the training process waits for."""

import os
from typing import Any, Dict, Optional

from torch.utils.data._utils import fetch

from ...core import records
from ...core.clock import now_ns
from ...core.hooks import Args, Hooks
from ...core.ranks import starter_pid
from ...core.sampler import CLOSE_SAMPLES
from ...core.transparent import wraps
from ...core.watch import Watch

MOST_WORKERS_SAMPLED = 16
MOST_FETCHES_TIMED = 200
WORKER_INTERVAL_S = 0.004
QUIET_WORKER_INTERVAL_S = 2.0


def watch_workers(watch: Watch, hooks: Hooks, module: Any) -> None:
    """`module` holds the function that a worker runs."""

    def begin(_args: Args, _kwargs: Dict[str, Any]) -> Optional[bool]:
        watch.active = False  # A worker never trains, whatever its dataset calls.
        if not watch.samples_stacks:
            return None
        sampler, watch.is_worker = watch.sampler, True
        sampler.stop()
        sampler.is_starting, sampler.is_quiet = False, not _claim_a_place(watch.journal.folder)
        sampler.skips_untimed, sampler.quiet_interval_s = sampler.is_quiet, QUIET_WORKER_INTERVAL_S
        _time_fetches(watch, 0 if sampler.is_quiet else MOST_FETCHES_TIMED)
        if not sampler.is_quiet:
            watch.introduce("worker")
            sampler.close_left, sampler.close_interval_s = CLOSE_SAMPLES, WORKER_INTERVAL_S
        sampler.start()
        return True

    hooks.patch("worker", module, "_worker_loop", begin, lambda *_: watch.sampler.stop())


def _claim_a_place(folder: str) -> bool:
    """Workers may start anew every epoch, and the first ones speak for the rest."""
    for place in range(MOST_WORKERS_SAMPLED):
        try:
            open(os.path.join(folder, "worker-%d-%d" % (starter_pid(), place)), "x").close()
            return True
        except OSError:
            continue
    return False


def _time_fetches(watch: Watch, most: int) -> None:
    left = most

    def timed(original: Any) -> Any:
        @wraps(original)
        def fetch(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal left
            start_ns = now_ns()
            watch.depth += 1
            try:
                return original(self, *args, **kwargs)
            finally:
                watch.depth -= 1
                if left == most > 0:  # By now the job's own initialisation has run.
                    watch.journal.write(records.WorkerCores(sorted(os.sched_getaffinity(0))))
                if left:
                    left -= 1
                    watch.journal.write(records.WorkerBatch(now_ns() - start_ns))

        return fetch

    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = timed(fetcher.fetch)  # type: ignore[method-assign]
