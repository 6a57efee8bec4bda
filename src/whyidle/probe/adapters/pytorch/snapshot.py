"""A copy of what training changes, on the host, which is put back in place."""

import copy
from typing import Any, Dict, Iterable, List, Tuple

import torch

from ...core.heap import has_room_for


def local(tensor: Any) -> Any:
    """Return this rank's part of a tensor, since reading all of a sharded one runs a collective.

    Through `.data`, a change is hidden from a backward pass that is still to come.
    """
    tensor = tensor.data
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _copy(value: Any) -> Any:
    return local(value).to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)


class Snapshot:
    def __init__(self, tensors: Iterable[Any], optimizers: Iterable[Any] = ()) -> None:
        """Copy these tensors and optimizers, or raise MemoryError if the host has no room."""
        self.tensors = list({id(each): each for each in tensors}.values())
        states = [state for optimizer in optimizers for state in optimizer.state.values()]
        held = [*self.tensors, *(each for state in states for each in state.values())]
        size = sum(local(t).numel() * t.element_size() for t in held if torch.is_tensor(t))
        if not has_room_for(size):
            raise MemoryError
        self._values = list(map(_copy, self.tensors))
        self._states: List[Tuple[Dict[Any, Any], Dict[Any, Any]]] = [
            (state, {key: _copy(each) for key, each in state.items()}) for state in states
        ]

    def restore_tensors(self) -> None:
        for tensor, values in zip(self.tensors, self._values):
            _put_back(tensor, values)

    def clear_moments(self) -> None:
        """Have Adam and its kind estimate their moments anew, as they do in their first steps."""
        for state in (state for state, _ in self._states if "exp_avg_sq" in state):
            for key in state.keys() & {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}:
                if torch.is_tensor(state[key]):
                    local(state[key]).zero_()
                else:
                    state[key] = 0

    def restore(self) -> None:
        self.restore_tensors()
        for state, saved in self._states:
            for key, value in saved.items():
                if not torch.is_tensor(value):
                    state[key] = copy.deepcopy(value)
                elif torch.is_tensor(state.get(key)):
                    _put_back(state[key], value)


def _put_back(tensor: Any, values: Any) -> None:
    target = local(tensor)
    if target.shape == values.shape:  # A cache may have grown.
        target.copy_(values)
