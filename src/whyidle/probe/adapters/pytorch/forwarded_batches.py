"""Counts a step's samples from the model's arguments, where no loader has shown them."""

from typing import Any, Optional

import torch

from ...core.hooks import Args
from ...core.steps import WARM_UP_STEPS, Counts, Steps
from .batches import BatchCounter, is_single_sample, leaves_of

MOST_CALLS_WITHOUT_TENSORS = 8


class ForwardedBatches:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._counter = BatchCounter()
        self._batch_axis: Optional[int] = None
        self._loop_calls = 0
        self.begin()

    def begin(self) -> None:
        self.calls = 0
        self._shape: Any = None  # Of the model's input, until its batch axis is known.
        self._looped: Optional[int] = None  # A module that may be called once for each sample.

    @property
    def is_following(self) -> bool:
        return self._shape is not None or self._looped is not None

    def count(self, module: Any, args: Args) -> bool:
        """Count a call's batch. Return whether further calls may tell more of it."""
        is_early, counts = self._steps.count < WARM_UP_STEPS, self._counter.count(args, None)
        self.calls += 1
        if not counts.samples and self.calls < MOST_CALLS_WITHOUT_TENSORS:
            return True  # Called with keywords, which a global hook does not get. Try a submodule.
        if is_single_sample(args):
            if is_early:
                self._looped, self._loop_calls = id(module), 1
                return True
            if self._loop_calls > 1:
                counts = Counts(self._loop_calls if args[0].dim() else 0)
        shape: Any = next((each.shape for _, each in leaves_of(args)), ())
        if len(shape) > 1 and counts.samples == shape[0]:
            counts.samples = shape[self._batch_axis or 0]
            if self._batch_axis is None and is_early:
                self._shape = shape
        self._steps.forwarded.add(counts)
        return self._shape is not None and self.follow(module, args)

    def follow(self, module: Any, args: Args) -> bool:
        """Note a later call of a warm-up step. Return whether further ones may tell more."""
        if self._looped is not None:
            self._loop_calls += id(module) == self._looped
            return True
        # Recurrent and attention layers say which axis of their input runs over the samples.
        is_first = getattr(module, "batch_first", None)
        if is_first is None or not (args and torch.is_tensor(args[0]) and args[0].dim() == 3):
            return True
        samples, (rows, columns) = args[0].shape[0 if is_first else 1], self._shape[:2]
        self._batch_axis = int(samples == columns != rows)
        self._steps.forwarded.samples += (columns - rows) * self._batch_axis
        return False
