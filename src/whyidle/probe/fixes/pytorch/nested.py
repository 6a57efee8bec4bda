"""Applies a function to every tensor of a batch, and keeps the batch's form."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any, Callable, List

import torch


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):  # Its batch sizes stay on the CPU.
        data, sizes, *orders = value
        return type(value)(change(data), sizes, *(map_tensors(change, each) for each in orders))
    if isinstance(value, (tuple, list)):
        items = [map_tensors(change, each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            changed[key] = map_tensors(change, item)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(
                instance, field.name, map_tensors(change, getattr(value, field.name))
            )
        return instance
    return value


def tensors_in(value: Any) -> List[Any]:
    found: List[Any] = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
