"""Finds the updates of a job that has no optimizer, by watching one trained tensor change."""

import ctypes
import math
import struct
import weakref
from collections import deque
from typing import Any, Callable, Deque, List, Tuple

import torch

MOST_GRAPH_NODES = 2000
PASSES_AWAITED = 67  # A prime, so that it falls into step with no accumulation.
BYTES_COMPARED = 4096
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# Two values in bfloat16 read as one in float32, which is NaN if the second is.
_FORMATS = {torch.float64: "d", torch.float16: "e"}


class HandUpdates:
    def __init__(self) -> None:
        self.weight: Callable[[], Any] = lambda: None
        self._fingerprint: Any = None  # As the latest backward pass left the weight.
        self._latest: Tuple[Any, ...] = ()  # As the pass in progress found it.
        self._view: Tuple[Any, Any, Any] = (bool, None, None)  # Of the weight's memory.
        self._changes_are_visible = False
        self._weights_passed_over = self._passes_unchanged = self._usual_unchanged = 0

    def choose_weight(self, outputs: Any) -> None:
        """Watch a tensor that this backward pass trains."""
        weight = _nearest_weight(outputs, self._weights_passed_over)
        if weight is not None:
            self.weight, self._latest = weakref.ref(weight), ()

    def after_backward(self) -> None:
        self._fingerprint, self._latest = self._latest, ()
        # A pass changes only the gradient, which no fingerprint with values includes.
        if len(self._fingerprint) < 3:
            weight = self.weight()
            self._fingerprint = None if weight is None else self._take_fingerprint(weight)

    def has_updated(self, may_have_optimizer: bool) -> bool:
        """Whether the weights were updated since the latest backward pass. Ask once for each."""
        before, self._fingerprint = self._fingerprint, None
        if before is None:
            return False
        weight = self.weight()
        if weight is None:
            return True
        self._latest = self._take_fingerprint(weight)
        is_overdue = self._passes_unchanged >= self._usual_unchanged
        # Once the weights have diverged, an update leaves them as they were.
        if self._latest != before or (is_overdue and _is_nan(weight, before)):
            self._changes_are_visible = True
            self._usual_unchanged, self._passes_unchanged = self._passes_unchanged, 0
            return True
        self._passes_unchanged += 1
        if self._changes_are_visible:
            return False
        if self._passes_unchanged % PASSES_AWAITED == 0:
            self.weight = lambda: None  # This tensor may not be trained. Pick another.
            self._weights_passed_over, self._passes_unchanged = self._weights_passed_over + 1, 0
        # On a GPU an update through `.data` leaves no sign that can be read without a sync.
        return weight.is_cuda and not may_have_optimizer

    def keep_visible(self, may_have_optimizer: bool) -> None:
        """Remember an update that has not been counted, before a replay undoes it."""
        if self.has_updated(may_have_optimizer):
            self._fingerprint = ()
        self.look_again()

    def look_again(self) -> None:
        """Read the weight anew at the end of the pass, since something else may change it."""
        self._latest = ()

    def _take_fingerprint(self, weight: Any) -> Tuple[Any, ...]:
        """Return the weight's version and some values, since `.data` leaves the version alone."""
        viewed, place, values = self._view
        if viewed() is not weight or place != (weight.data_ptr(), weight.numel()):
            if weight.is_cuda:
                gradient = weight.grad
                return weight._version, None if gradient is None else gradient._version
            is_plain = type(weight) in PLAIN_TENSORS and weight.layout is torch.strided
            if not (is_plain and weight.device.type == "cpu" and weight.is_contiguous()):
                return (weight._version,)
            place = (weight.data_ptr(), weight.numel())
            size = min(place[1] * weight.element_size(), BYTES_COMPARED) if place[0] else 0
            values = (ctypes.c_char * size).from_address(place[0])
            self._view = (weakref.ref(weight), place, values)
        return weight._version, place[1], values.raw


def _is_nan(weight: Any, fingerprint: Tuple[Any, ...]) -> bool:
    """Whether the weight's first value is NaN, read from its bytes since an operator is slow."""
    values, form = fingerprint[2] if len(fingerprint) > 2 else b"", _FORMATS.get(weight.dtype, "f")
    return len(values) >= struct.calcsize(form) and math.isnan(struct.unpack_from(form, values)[0])


def _nearest_weight(outputs: Any, passed_over: int) -> Any:
    """Return a trained tensor close to the loss, since such a one gets a gradient in every step."""
    loss = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
    nodes: Deque[Any] = deque([getattr(loss, "grad_fn", None)])
    leaves: List[Any] = []
    for _ in range(MOST_GRAPH_NODES):
        if not nodes or len(leaves) >= 4:
            break
        node = nodes.popleft()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif node is not None:
            nodes.extend(following for following, _ in node.next_functions)
    parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
    ranked = sorted(parameters or leaves, key=lambda leaf: int(leaf.numel()))
    return ranked[passed_over % len(ranked)] if ranked else None
