"""Journals what each loader reads, wherever it reads it, so that two trials can be compared."""

import contextlib
import os
import sys
from typing import Any, Dict, Iterator, List, Optional, Tuple

import torch

from ...core import records
from ...core.digest import digest
from ...core.hooks import Args
from ...core.patches import lasting
from ...core.training_log import MOST_BATCHES, TrainingLog
from ...core.transparent import wraps
from ...core.watch import Watch
from ...fixes.pytorch.dataset_guard import read_positions
from ...fixes.pytorch.fingerprint import generator_state
from . import generators
from .identity import length_of
from .workers import fetchers, worker_module

SAMPLES_PER_BATCH = 8
# A dataset that has drawn no random number in this many batches is left unseeded.
BATCHES_TESTED_FOR_DRAWS = 2


class Reads:
    def __init__(self, watch: Watch, log: TrainingLog) -> None:
        self._log = log
        self._watch = watch
        self._hooks = watch.hooks
        self._inherited: Dict[int, int] = {}
        self._asked_for_id = False
        self._check = 0
        self._batches: Dict[int, int] = {}
        self._draws: Dict[int, bool] = {}

    def install(self) -> None:
        self._hooks.patch("data", worker_module(), "_worker_loop", self._become_worker)
        for fetcher, streams in zip(fetchers(), (False, True)):
            lasting.replace(fetcher, "fetch", self._checked(fetcher.fetch, streams))

    def _become_worker(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self._batches, self._inherited = {}, _open_files()
        worker = worker_module()

        def noting_id(info: Any, name: str) -> Any:
            if name == "id" and sys._getframe(1).f_code.co_filename != worker.__file__:
                self._asked_for_id = True
            return object.__getattribute__(info, name)

        lasting.replace(worker.WorkerInfo, "__getattribute__", noting_id)

    def _check_in_progress(self) -> Optional[int]:
        """Return the number of the check in progress, from a link that workers can read too."""
        if not self._log.is_kept and torch.utils.data.get_worker_info() is None:
            return None
        try:
            check = int(os.readlink(os.path.join(self._watch.journal.folder, "check")))
        except OSError:
            return None
        if check != self._check:
            self._check, self._batches = check, {}
        return check

    def _checked(self, original: Any, streams: bool) -> Any:
        @wraps(original)
        def checked(fetcher: Any, indices: Any) -> Any:
            dataset, check = fetcher.dataset, self._check_in_progress()
            if check is None:
                return original(fetcher, indices)
            count = self._batches[id(dataset)] = self._batches.get(id(dataset), 0) + 1
            if count > MOST_BATCHES:
                return original(fetcher, indices)
            info = torch.utils.data.get_worker_info()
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
                examples=None if streams else length_of(dataset),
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
        """Seed the generators by a batch's indices, so that augmentation agrees in any process."""
        seed = digest(indices)
        with generators.seeded(seed) as before:
            yield
            drew = generators.have_drawn_since(before)
        self._draws[id(dataset)] = drew or self._draws.get(id(dataset), False)
        facts["seed"] = seed if drew else None


def _digests(pairs: List[Tuple[Any, Any]], streams: bool) -> List[Tuple[int, int]]:
    """Return keys and checksums of the samples with the lowest keys, which recur most."""
    if not streams:
        pairs = [(key if isinstance(key, int) else digest(key), each) for key, each in pairs]
        pairs.sort(key=lambda pair: pair[0])
    return [(key or 0, digest(sample)) for key, sample in pairs[:SAMPLES_PER_BATCH]]


def _generator_states(holder: Any, depth: int = 0) -> List[str]:
    """Return the states of the random generators that a dataset owns."""
    if type(holder).__module__ != "itertools" and generator_state(holder):
        return list(map(repr, generator_state(holder)))
    if depth > 3 or isinstance(holder, (type, type(sys))):
        return []
    members = holder if isinstance(holder, list) else getattr(holder, "__dict__", {}).values()
    return [s for _, each in zip(range(32), members) for s in _generator_states(each, depth + 1)]


def _open_files() -> Dict[int, int]:
    """Duplicate each file that is open for reading, and return the duplicates' positions."""
    return {os.dup(number): position for number, position in read_positions().items()}
