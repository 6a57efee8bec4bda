"""Counts as a step each replay of a CUDA graph that recorded an update of the weights."""

import weakref
from typing import Any, Callable, Dict, Optional

import torch

from ...core.hooks import RAISED, Args
from ...core.watch import Counts
from .profiler import hangs_with_graphs


class GraphSteps:
    def __init__(self, loop: Any, on_step: Callable[[], None]) -> None:
        self.capturing = self.has_captured = False
        self._loop = loop
        self._watch = loop.watch
        self._on_step = on_step
        self._batch: Optional[Counts] = None
        self._steps: Any = weakref.WeakKeyDictionary()

    def install(self) -> None:
        graph, patch = torch.cuda.CUDAGraph, self._loop.hooks.patch
        patch("graphs", graph, "capture_begin", self._before_capture)
        patch("graphs", graph, "capture_end", self._before_end)
        patch("graphs", graph, "replay", lambda args, kwargs: self._steps.get(args[0]), self._after)

    def _before_capture(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self._loop.leave_fast_path()
        if hangs_with_graphs():
            self._loop.window.close()
        self.capturing, self.has_captured, self._batch = True, True, None

    def note_update(self) -> None:
        """Nothing has run yet, so this is no step."""
        self._batch, self._watch.forwarded = self._batch or self._watch.forwarded, Counts()

    def _before_end(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self.capturing = False
        if self._batch is not None:
            self._steps[args[0]] = self._batch

    def _after(self, batch: Counts, result: Any) -> None:
        if result is not RAISED:
            self._watch.forwarded.add(batch)
            self._on_step()
