"""Samples the first few loader workers, to find the line that the training process waits for."""

import os
from typing import Any, Dict, List, Optional

import torch

from ...core import records
from ...core.clock import now_ns
from ...core.hooks import Args
from ...core.patches import lasting
from ...core.ranks import starter_pid
from ...core.sampling import Sampling
from ...core.transparent import wraps
from ...core.watch import Watch
from . import private_names

MOST_WORKERS_SAMPLED = 16
MOST_FETCHES_TIMED = 200


def worker_module() -> Any:
    """Return the module of torch's that holds the function that a worker runs."""
    private_names.require("workers")
    return torch.utils.data._utils.worker


def fetchers() -> List[Any]:
    """Return torch's classes that build a batch from a dataset: for indices, and for a stream."""
    fetch = torch.utils.data._utils.fetch
    return [fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher]


def watch_workers(watch: Watch, sampling: Sampling, module: Any = None) -> None:
    """Hook the start of torch's workers, or of those in another library's module."""

    def begin(_args: Args, _kwargs: Dict[str, Any]) -> Optional[bool]:
        watch.hooks.is_active = False  # A worker never trains, whatever its dataset calls.
        if not sampling.is_wanted:
            return None
        is_sampled = _claim_a_place(watch.journal.folder)
        _time_fetches(watch, MOST_FETCHES_TIMED * is_sampled)
        sampling.sample_worker(is_closely=is_sampled)
        return True

    owner = module or worker_module()
    watch.hooks.patch("worker", owner, "_worker_loop", begin, lambda *_: sampling.stop())


def _claim_a_place(folder: str) -> bool:
    """Return whether this worker is among the first few, which speak for those of later epochs."""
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
            watch.spans.depth += 1
            try:
                return original(self, *args, **kwargs)
            finally:
                watch.spans.depth -= 1
                if left == most > 0:  # By now the job's own initialisation has run.
                    watch.journal.write(records.WorkerCores(sorted(os.sched_getaffinity(0))))
                if left:
                    left -= 1
                    watch.journal.write(records.WorkerBatch(now_ns() - start_ns))

        return fetch

    for fetcher in fetchers():
        lasting.replace(fetcher, "fetch", timed(fetcher.fetch))
