"""Recognises the training loader again in another run, before it has been used."""

import linecache
import multiprocessing
import os
import sys
import weakref
from typing import Any, Dict, NamedTuple, Optional, Tuple

import torch
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

from ...core.literals import without_secret_literals
from ...core.process import is_installed
from ...core.transparent import PROBE_FOLDER

Identity = Dict[str, Any]
_NOT_THE_BUILDER = (PROBE_FOLDER, os.path.dirname(torch.__file__) + os.sep)


class Options(NamedTuple):
    """A loader's options, with the fixes that are in force."""

    identity: Optional[Identity]
    workers: int
    prefetch: Optional[int]
    persistent: bool
    streams: bool
    batch_size: Optional[int]
    examples: Optional[int]
    epoch_batches: Optional[int]


def options_of(loader: Any, identity: Optional[Identity]) -> Options:
    streams = isinstance(loader.dataset, IterableDataset)
    batches = loader.batch_sampler
    # A trainer may wrap the batch sampler, to share its batches out among ranks.
    inner = getattr(batches, "batch_sampler", batches)
    return Options(
        identity,
        loader.num_workers,
        getattr(loader, "prefetch_factor", None),
        getattr(loader, "persistent_workers", False),
        streams,
        inner.batch_size if type(inner) is BatchSampler else None,
        None if streams else length_of(loader.dataset),
        None if streams else length_of(loader),
    )


def length_of(loader: Any) -> Optional[int]:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def sampler_of(arguments: Dict[str, Any]) -> Any:
    return getattr(arguments.get("batch_sampler"), "sampler", arguments.get("sampler"))


def start_method() -> str:
    """Return how a DataLoader would start its workers, without making that choice final."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


class Identities:
    def __init__(self) -> None:
        self._by_dataset: Dict[int, Tuple[Any, Identity]] = {}

    def note(self, arguments: Dict[str, Any]) -> Identity:
        """Return the identity of a DataLoader that is being built with these arguments."""
        dataset, sampler = arguments["dataset"], sampler_of(arguments)
        in_order = sampler is None or isinstance(sampler, SequentialSampler)
        line, in_library = _building_line()
        earlier = self.of(dataset)
        # Trainers rebuild the user's loader around the same dataset. It stays the same loader.
        if earlier is not None and in_library:
            return earlier
        identity = {
            "dataset": type(dataset).__name__,
            "line": line,
            "shuffled": bool(arguments.get("shuffle")) or not in_order,
        }
        try:
            alive: Any = weakref.ref(dataset)
        except TypeError:
            alive = None  # A list, say. Its id must do.
        self._by_dataset[id(dataset)] = (alive, identity)
        return identity

    def of(self, dataset: Any) -> Optional[Identity]:
        alive, identity = self._by_dataset.get(id(dataset), (None, None))
        return identity if alive is None or alive() is dataset else None


def _building_line() -> Tuple[str, bool]:
    """Return the text of the line that builds a loader, and whether it is in a library."""
    frame = sys._getframe(1)
    while True:
        file = frame.f_code.co_filename
        line = linecache.getline(file, frame.f_lineno).strip()
        only_forwards = file.startswith(_NOT_THE_BUILDER) or "*args" in line
        if frame.f_back is None or not only_forwards:
            return without_secret_literals(line), is_installed(file)
        frame = frame.f_back
