"""Whether a model's kernels are all that it does. A replay runs none of its Python."""

import contextlib
from typing import Any, Iterator, List, Optional

import torch

from ...adapters.pytorch import generators
from ...core.ranks import is_one_of_several
from .fingerprint import THOROUGH, fingerprint
from .replay import recurrent_dropout_in

_PLAIN_VALUES = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The last holds the fixes' own wrappers, which change when another fix goes on or off.
_TORCHS_OWN = {*vars(torch.nn.Module()), "_compiled_call_impl"}


def configuration(module: Any) -> int:
    """Hash all that a graph would hold fixed, nested settings and the model's globals included."""
    facts: List[Any] = []
    nested: List[Any] = []
    for part in module.modules():
        nested.append(type(part))
        for name, value in vars(part).items():
            if type(value) in _PLAIN_VALUES:
                facts.append(value)
            elif name not in _TORCHS_OWN:
                nested.append(value)
        facts += (len(getattr(part, name, ())) for name in _HOOKS)
    for tensor in (*module.parameters(), *module.buffers()):
        facts += (tensor.data_ptr(), tensor.requires_grad)
    return hash(repr((facts, fingerprint(nested, THOROUGH))))


def hindrance_in(module: Any) -> Optional[str]:
    parts = list(module.modules())
    if any(getattr(part, name, None) for part in parts for name in _HOOKS):
        return "it has hooks, which a replay would skip"
    weights = list(module.parameters())
    if any(type(each.data) is not torch.Tensor for each in weights):
        return "its weights are sharded, or no ordinary tensors"
    if len({each.device for each in weights}) > 1 or isinstance(module, torch.nn.DataParallel):
        return "it is on several devices"
    return recurrent_dropout_in(module)


class SideEffects:
    """Watches one ordinary call of a model for anything that a replay would not repeat."""

    def __init__(self, module: Any) -> None:
        self.found: Optional[str] = None
        self._module = module

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        settings, states = configuration(self._module), generators.states()
        collectives: List[Any] = []
        with _noting_collectives(collectives) if is_one_of_several() else contextlib.ExitStack():
            yield
        if collectives:
            self.found = "it talks to other ranks, which may not be replaying"
        elif generators.have_drawn_since(states):
            self.found = "it draws random numbers on the CPU"
        elif settings != configuration(self._module):
            self.found = "it changes its own attributes or a global"


def _noting_collectives(seen: List[Any]) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.extend([op] * ("c10d" in op.namespace))
            return op(*args, **(kwargs or {}))

    return Noting()  # type: ignore[no-untyped-call]
