"""Journals what each loader reads, wherever it reads it, so that two trials can be compared."""

import contextlib
import os
import random
import sys
from typing import Any, Dict, Iterator, List, Optional, Tuple

import torch
from torch.utils.data._utils import fetch, worker

from ...core import records
from ...core.digest import digest
from ...core.hooks import Args, Hooks
from ...core.training_log import MOST_BATCHES, TrainingLog
from ...core.transparent import wraps
from ...core.watch import Watch
from ...fixes.pytorch.dataset_guard import read_positions
from . import generators

SAMPLES_PER_BATCH = 8
# A dataset that has drawn no random number in this many batches is left unseeded.
BATCHES_TESTED_FOR_DRAWS = 2


class Reads:
    def __init__(self, watch: Watch, hooks: Hooks, log: TrainingLog) -> None:
        self._log = log
        self._watch = watch
        self._hooks = hooks
        self._inherited: Dict[int, int] = {}
        self._asked_for_id = False
        self._check = 0
        self._batches: Dict[int, int] = {}
        self._draws: Dict[int, bool] = {}

    def install(self) -> None:
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            fetcher.fetch = self._checked(fetcher.fetch)  # type: ignore[method-assign]
        self._hooks.patch("data", worker, "_worker_loop", self._become_worker)

    def _become_worker(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self._batches, self._inherited = {}, _open_files()
        reads = self

        def noting_id(info: Any, name: str) -> Any:
            if name == "id" and sys._getframe(1).f_code.co_filename != worker.__file__:
                reads._asked_for_id = True
            return object.__getattribute__(info, name)

        worker.WorkerInfo.__getattribute__ = noting_id  # type: ignore[method-assign]

    def _check_in_progress(self) -> Optional[int]:
        """Workers hear of it through a link, which the launcher sets."""
        if not self._log.is_kept and worker.get_worker_info() is None:
            return None
        try:
            check = int(os.readlink(os.path.join(self._watch.journal.folder, "check")))
        except OSError:
            return None
        if check != self._check:
            self._check, self._batches = check, {}
        return check

    def _checked(self, original: Any) -> Any:
        @wraps(original)
        def checked(fetcher: Any, indices: Any) -> Any:
            dataset, check = fetcher.dataset, self._check_in_progress()
            if check is None:
                return original(fetcher, indices)
            count = self._batches[id(dataset)] = self._batches.get(id(dataset), 0) + 1
            if count > MOST_BATCHES:
                return original(fetcher, indices)
            streams = isinstance(fetcher, fetch._IterableDatasetFetcher)
            info = worker.get_worker_info()
            facts: Dict[str, Any] = {
                "check": check,
                "dataset": type(dataset).__name__,
                "worker": info and object.__getattribute__(info, "id"),
                "pid": os.getpid(),
            }
            own = _generator_states(dataset) if count == 1 else None
            collate = fetcher.collate_fn

            def collate_noting(samples: Any) -> Any:
                batched = fetcher.auto_collation
                pairs = zip(indices, samples) if batched else [(indices, samples)]
                facts["samples"] = self._hooks.attempt("data", _digests, list(pairs), streams)
                return collate(samples)

            fetcher.collate_fn = collate_noting
            seeds = not streams and (count <= BATCHES_TESTED_FOR_DRAWS or self._draws[id(dataset)])
            try:
                with self._seeded(dataset, indices, facts) if seeds else contextlib.ExitStack():
                    batch = original(fetcher, indices)
            finally:
                fetcher.collate_fn = collate
            if own and own != _generator_states(dataset):
                facts["own_generator"] = digest(own)
            facts.update(
                examples=len(dataset) if hasattr(dataset, "__len__") and not streams else None,
                asked_for_id=self._asked_for_id,
                shares_file=any(
                    os.lseek(file, 0, os.SEEK_CUR) != at for file, at in self._inherited.items()
                ),
            )
            self._watch.journal.write(records.BatchRead(facts))
            return batch

        return checked

    @contextlib.contextmanager
    def _seeded(self, dataset: Any, indices: Any, facts: Dict[str, Any]) -> Iterator[None]:
        """Random augmentation then gives the same batch in whichever process it runs."""
        seed = digest(indices)
        with generators.seeded(seed) as before:
            yield
            drew = generators.have_drawn_since(before)
        self._draws[id(dataset)] = drew or self._draws.get(id(dataset), False)
        facts["seed"] = seed if drew else None


def _digests(pairs: List[Tuple[Any, Any]], streams: bool) -> List[Tuple[int, int]]:
    """Of a few samples, with their keys. The lowest keys recur, however batches are drawn."""
    if not streams:
        pairs = [(key if isinstance(key, int) else digest(key), each) for key, each in pairs]
        pairs.sort(key=lambda pair: pair[0])
    return [(key or 0, digest(sample)) for key, sample in pairs[:SAMPLES_PER_BATCH]]


def _generator_states(holder: Any, depth: int = 0) -> List[str]:
    """Of the random generators that a dataset owns, which a new worker gets a copy of."""
    if isinstance(holder, torch.Generator):
        return [repr(holder.get_state().tolist())]
    if isinstance(holder, random.Random) and not isinstance(holder, random.SystemRandom):
        return [repr(holder.getstate())]
    if type(holder).__module__.startswith("numpy.random"):
        state = holder.get_state() if hasattr(holder, "get_state") else None
        return [repr(state or getattr(getattr(holder, "bit_generator", None), "state", None))]
    if depth > 3 or isinstance(holder, (type, type(sys))):
        return []
    members = holder if isinstance(holder, list) else getattr(holder, "__dict__", {}).values()
    return [s for _, each in zip(range(32), members) for s in _generator_states(each, depth + 1)]


def _open_files() -> Dict[int, int]:
    """A duplicate goes on showing the shared position if the worker opens the file anew."""
    return {os.dup(number): position for number, position in read_positions().items()}
