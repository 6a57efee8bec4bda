"""torch.compile around the model, with or without CUDA graphs."""

from typing import Any, Optional

import torch

from ...fix import ALREADY, Fix
from .roots import Call


class Compile(Fix):
    def install(self) -> None:
        self._was_compiled = False
        self.loop.fixes.roots.search()

    def after_first_step(self) -> None:
        self._was_compiled = _graphs() > 0
        if not self._was_compiled:
            self.loop.fixes.roots.wrappers.append(self._compiled)

    def _compiled(self, module: Any, call: Call) -> Call:
        mode = "reduce-overhead" if self.value == "cuda-graphs" else None
        compiled, forwards = torch.compile(call, mode=mode), self.loop.forwards
        forwards.compiled = True
        forwards.remove_hooks()

        def run(*args: Any, **kwargs: Any) -> Any:
            if forwards.looking:
                forwards.before_call(module, (*args, kwargs) if kwargs else args)
            # Evaluation stays as it was: it would need graphs of its own, which no trial has seen.
            chosen = compiled if torch.is_grad_enabled() else call
            result = chosen(*args, **kwargs)
            forwards.after_call()
            return result

        return run

    def obstacle(self) -> Optional[str]:
        self.stack = self.loop.fixes.roots.stack
        if self._was_compiled:
            return ALREADY
        if not _graphs():
            return "torch.compile captured no graph, as with nn.LSTM and nn.GRU"
        if self.value == "cuda-graphs" and not self._replays_graphs():
            return "no CUDA graph was recorded"
        return None

    def _replays_graphs(self) -> bool:
        if not self.loop.settings.uses_gpu():
            return False
        from torch._inductor.cudagraph_trees import get_manager

        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        return manager is not None and any(manager.roots.values())


def _graphs() -> int:
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])
