"""Regroups the training loader's examples by length."""

import operator
import random
import time
from collections.abc import Mapping
from typing import Any, Dict, Iterator, List, Optional, Tuple

import torch
from torch.utils.data import BatchSampler, IterableDataset

from ...core.fix import first_line
from ...core.hooks import came_from_signal_handler
from ..batching import bucketed
from .epochs import set_option
from .loading import LoaderFix

EXAMPLES_TIMED = 200
LONGEST_MEASURING_S = 60


class Bucketing(LoaderFix):
    changes_batches = True

    def prepare(self) -> None:
        self.refusal: Optional[str] = "the job forms its batches itself"
        self._lengths: Dict[int, Tuple[Any, Optional[List[int]]]] = {}
        self.rng = random.Random(0)

    def change(self, loader: Any) -> bool:
        batches, dataset = loader.batch_sampler, loader.dataset
        if type(batches) is not BatchSampler or isinstance(dataset, IterableDataset):
            return False
        set_option(loader, "batch_sampler", self._regrouped(batches, dataset))
        return True

    def _regrouped(self, batches: Any, dataset: Any) -> Any:
        if isinstance(batches.sampler, _ByLength):
            return batches
        by_length = _ByLength(batches.sampler, batches.batch_size, dataset, self)
        return BatchSampler(by_length, batches.batch_size, batches.drop_last)

    def lengths_in(self, dataset: Any) -> Optional[List[int]]:
        if id(dataset) not in self._lengths:
            try:
                lengths = self._measure(dataset)
            except Exception as error:
                if came_from_signal_handler(error):
                    raise
                lengths = None
                self.give_up("reading the examples' lengths failed, with " + first_line(error))
            self._lengths = {id(dataset): (dataset, lengths)}
        return self._lengths[id(dataset)][1]

    def _measure(self, dataset: Any) -> Optional[List[int]]:
        started_s, both = time.monotonic(), []
        for index in range(len(dataset)):
            example = dataset[index]
            both.append((_length(example, 0), _length(example, -1)))
            if index == EXAMPLES_TIMED:
                expected_s = (time.monotonic() - started_s) * len(dataset) / index
                if expected_s > LONGEST_MEASURING_S:
                    self.refusal = "reading every example's length would take %d s" % expected_s
                    return None
        # Either axis may be time, and the other is then the same in every example.
        lengths = max(map(list, zip(*both)), key=lambda each: len(set(each)), default=[])
        if len(set(lengths)) < 2:
            self.refusal = "the dataset pads every example to one length; pad each batch instead"
            return None
        self.refusal = None
        return lengths

    def holds_for(self, loader: Any) -> Optional[str]:
        return self.refusal


class TokenBudget(Bucketing):
    def _regrouped(self, batches: Any, dataset: Any) -> Any:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.refusal = "the ranks would take different numbers of steps"
            return batches
        return _ByTokens(batches, dataset, self)


class _ByTokens:
    """Regroups whatever the job's own sampler draws."""

    def __init__(self, batches: Any, dataset: Any, fix: Bucketing) -> None:
        self._batches = batches
        self._dataset = dataset
        self._fix = fix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._batches,), 0)

    def _plan(self, order: Any, seed: int) -> Any:
        import numpy as np

        from .. import token_batches

        lengths = np.array(self._fix.lengths_in(self._dataset))[:, None]
        budget = token_batches.Budget(int(self._fix.value))
        return token_batches.plan(lengths, np.array(order), budget, 1, np.random.RandomState(seed))

    def __len__(self) -> int:
        if self._fix.lengths_in(self._dataset) is None:
            return len(self._batches)
        return len(self._plan(range(len(self._dataset)), 0).starts)

    def __iter__(self) -> Iterator[List[int]]:
        if self._fix.lengths_in(self._dataset) is None:
            yield from self._batches
            return
        plan = self._plan(list(self._batches.sampler), self._fix.rng.getrandbits(32))
        for step in range(len(plan.starts)):
            yield plan.batch(step, 0)


class _ByLength:
    def __init__(self, sampler: Any, batch_size: int, dataset: Any, fix: Bucketing) -> None:
        self._sampler = sampler
        self._batch_size = batch_size
        self._dataset = dataset
        self._fix = fix

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __reduce__(self) -> Any:
        # A pickled loader must load where whyidle is not, so it gets the job's own sampler back.
        return operator.getitem, ((self._sampler,), 0)

    def __iter__(self) -> Iterator[int]:
        lengths = self._fix.lengths_in(self._dataset)
        if lengths is None:
            yield from self._sampler
        else:
            yield from bucketed(self._sampler, lengths, self._batch_size, self._fix.rng)


def _length(example: Any, axis: int) -> int:
    """Return the length of an example's longest sequence. Labels and ids have none."""
    if isinstance(example, Mapping):
        example = tuple(example.values())
    if hasattr(example, "shape"):
        return int(example.shape[axis]) if len(example.shape) else 0
    if isinstance(example, (tuple, list)) and example and len(example) <= 8:
        inner = max(_length(each, axis) for each in example)
        if inner and not all(isinstance(each, str) for each in example):
            return inner
    return len(example) if hasattr(example, "__len__") else 0
