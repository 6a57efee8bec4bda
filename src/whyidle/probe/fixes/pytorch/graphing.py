"""Replays the model's forward and backward passes as CUDA graphs, one pair for each shape.

The loss and the update are the job's own code, which cannot be recorded from outside.
"""

import contextlib
from typing import Any, Iterator, List, Optional

import torch

from ...adapters.pytorch import private_names
from . import replay, replayable
from .graph_pair import GraphPair
from .nested import tensors_in
from .roots import Call, ModelFix

# A graph that is wrong for a reason that nothing else shows may only be so later.
FIRST_CHECKED_REPLAYS = (1, 8)
REPLAYS_BETWEEN_CHECKS = 512


class CudaGraph(ModelFix):
    def prepare(self) -> None:
        self._all: List[replay.Graphs] = []
        self._reason = "the model was not called again with the same shapes"
        self._replays = 0

    def apply(self) -> None:
        private_names.require("graph fix")
        super().apply()

    def release(self) -> None:
        super().release()
        for graphs in self._all:
            graphs.recorded.clear()
        del self._all[:]

    def _note(self, reason: str) -> None:
        self._reason = reason

    def changed_call(self, module: Any, call: Call) -> Call:
        graphs = replay.Graphs(self._note)
        self._all.append(graphs)

        def run(*args: Any, **kwargs: Any) -> Any:
            batch = (args, kwargs)
            inputs = tensors_in(batch)
            if not module.training:
                return call(*args, **kwargs)
            if not inputs or not all(each.is_cuda for each in inputs):
                graphs.give_up("", replay.NO_GPU)
                return call(*args, **kwargs)
            fixed = (torch.is_autocast_enabled(), replayable.configuration(module))
            shape = replay.shape_of((batch, fixed))
            if shape in graphs.fallbacks:
                return call(*args, **kwargs)
            pair = graphs.recorded.get(shape)
            if pair is None and not graphs.wants_one(shape):
                return self._warm_up(module, call, batch)
            with torch.cuda.device(inputs[0].device):
                if pair is None or _is_check_due(pair):
                    with self._one_off_work(graphs, shape):
                        pair = pair or GraphPair(module, call, batch, self._on_misuse)
                        pair.check(batch)
                        graphs.recorded[shape] = pair
                pair = graphs.recorded.get(shape)
                # A second call before the backward pass would overwrite what the first one saved.
                if pair is None or pair.awaits_backward:
                    return call(*args, **kwargs)
                self._replays, pair.replays = self._replays + 1, pair.replays + 1
                return pair(inputs)

        return run

    def _warm_up(self, module: Any, call: Call, batch: Any) -> Any:
        effects = replayable.SideEffects(module)
        with effects.watching():
            result = call(*batch[0], **batch[1])
        reason = replayable.hindrance_in(module) or effects.found
        if reason:
            self.give_up("the model cannot be replayed: " + reason)
        return result

    def _on_misuse(self) -> None:
        self.give_up("the job differentiates one pass twice, which a graph cannot")

    @contextlib.contextmanager
    def _one_off_work(self, graphs: replay.Graphs, shape: str) -> Iterator[None]:
        """Time a recording or a check as compiling, and leave this shape eager if it fails."""
        entered = self.watch.spans.enter()
        try:
            yield
        except RuntimeError as error:
            graphs.give_up(shape, str(error).partition("\n")[0])
        finally:
            self.watch.spans.leave("compile", entered)

    def obstacle(self) -> Optional[str]:
        if self._replays and any(each.recorded for each in self._all):
            return None
        return "the model cannot be replayed: " + self._reason


def _is_check_due(pair: GraphPair) -> bool:
    count = pair.replays + 1
    is_due = count in FIRST_CHECKED_REPLAYS or count % REPLAYS_BETWEEN_CHECKS == 0
    return is_due and not pair.awaits_backward
