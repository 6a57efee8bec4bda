"""Counts as a step each replay of a CUDA graph that recorded an update of the weights."""

import weakref
from typing import Any, Callable, Dict, Optional

import torch

from ...core.hooks import RAISED, Args
from ...core.steps import Counts
from ...core.watch import Watch
from ...core.window import Window
from .engine import EngineState
from .profiler import hangs_with_graphs


class GraphSteps:
    def __init__(
        self, watch: Watch, window: Window, engine: EngineState, on_step: Callable[[], None]
    ) -> None:
        self._watch, self._window, self._engine = watch, window, engine
        self._on_step = on_step
        self._batch: Optional[Counts] = None
        self._steps: Any = weakref.WeakKeyDictionary()

    def install(self) -> None:
        graph, patch = torch.cuda.CUDAGraph, self._watch.hooks.patch
        patch("graphs", graph, "capture_begin", self._before_capture)
        patch("graphs", graph, "capture_end", self._before_end)
        patch("graphs", graph, "replay", lambda args, kwargs: self._steps.get(args[0]), self._after)

    def _before_capture(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if hangs_with_graphs():
            self._window.close()
        self._engine.is_capturing = self._engine.has_captured = True
        self._batch = None

    def note_update(self) -> None:
        """Record an update during a capture. It counts as a step only when it is replayed."""
        steps = self._watch.steps
        counted = steps.forwarded if steps.forwarded.samples else Counts(round(steps.batch_size))
        self._batch, steps.forwarded = self._batch or counted, Counts()

    def _before_end(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._engine.is_capturing = False
        if self._batch is not None:
            self._steps[args[0]] = self._batch

    def _after(self, batch: Counts, result: Any) -> None:
        if result is not RAISED:
            self._watch.steps.forwarded.add(batch)
            self._on_step()
