"""torch.compile around the model, with or without CUDA graphs."""

from typing import Any, Optional

import torch

from ...adapters.pytorch import private_names
from ...core.fix import ALREADY
from .double_backward import CompiledCall
from .nested import map_tensors, tensors_in
from .roots import Call, ModelFix

TWICE = "the job differentiates its gradients, which compiled code cannot"
_SETTINGS = {
    # So that a backward pass that cannot be compiled fails where there is a way back.
    "force_non_lazy_backward_lowering": True,
    "donated_buffer": False,  # Or a backward pass with retain_graph raises.
}


class Compile(ModelFix):
    compiles = True
    _was_compiled = False

    def apply(self) -> None:
        private_names.require("compile fix")
        from torch._functorch import config

        hook = self.job.module_hook
        self._was_compiled = hook.is_suspended
        if self.job.engine.differentiates_twice:
            self.give_up(TWICE)
        if self._was_compiled or self.gave_up:
            return
        for name, value in _SETTINGS.items():
            if hasattr(config, name):
                self.patches.assign(config, name, value)
        hook.suspend()
        self.patches.on_undo(hook.resume)
        super().apply()

    def changed_call(self, module: Any, call: Call) -> Call:
        mode = "reduce-overhead" if self.value == "cuda-graphs" else None
        compiled = torch.compile(call, mode=mode)

        def run(*args: Any, **kwargs: Any) -> Any:
            result = compiled(*args, **kwargs)
            # The next replay overwrites its outputs, which the job may keep.
            result = map_tensors(torch.clone, result) if mode else result
            if torch.is_grad_enabled() and not tensors_in(result):
                self.give_up("the model returns no plain tensors, whose gradients it could follow")
            return CompiledCall(module, call, lambda: self.give_up(TWICE)).guard(
                (args, kwargs), result
            )

        return run

    def obstacle(self) -> Optional[str]:
        if self._was_compiled:
            return ALREADY
        if not _graphs():
            return "torch.compile captured no graph, as with nn.LSTM and nn.GRU"
        if self.value == "cuda-graphs" and not self._replays_graphs():
            return "no CUDA graph was recorded"
        return None

    def _replays_graphs(self) -> bool:
        if self.job.settings.gpu is None:
            return False
        private_names.require("compiled graphs")
        from torch._inductor.cudagraph_trees import get_manager

        manager = get_manager(self.job.settings.gpu, create_if_none_exists=False)
        return manager is not None and any(manager.roots.values())


def _graphs() -> int:
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])
