"""Finds the step boundaries: one per update of the weights, however it is written."""

import ctypes
import functools
import weakref
from collections import deque
from typing import Any, Callable, Deque, Dict, List, Optional, Set, Tuple

import torch

from ...core import patches
from ...core.clock import now_ns
from ...core.hooks import RAISED, Args
from ...core.transparent import PicklesAsOriginal, hide_frames
from ...core.weak import WeakMap
from .compiler import is_dynamo_compiling

MOST_OPTIMIZERS = 4096
MOST_GRAPH_NODES = 2000
PASSES_AWAITED = 67  # A prime, so that it falls into step with no accumulation.
BYTES_COMPARED = 4096
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Updates:
    def __init__(self, loop: Any, runtime: Any) -> None:
        self._loop = loop
        self._watch = loop.watch
        self._hooks = loop.hooks
        self._runtime = runtime
        self._backward: Optional[Tuple[Any, str, Any, Any]] = None
        self._optimizer_built = False
        self._watched_steps: Dict[Any, Any] = {}  # By the optimizer's class.
        self.on_loss: Optional[Callable[[Any], None]] = None
        self.on_update: Callable[[Any], None] = lambda optimizer: None
        self.reset()

    def reset(self) -> None:
        self.in_backward = self.differentiates_twice = False
        self.is_regular = True  # Whether the fast path could find this job's updates.
        self._accumulates = False
        self._in_optimizer = False
        self._lead: Optional[int] = None
        # For each other optimizer: the step at which it last ran, and when, if only once so far.
        self._others: Dict[int, Tuple[int, Optional[int]]] = {}
        self._weight: Callable[[], Any] = lambda: None
        self._optimizer: Callable[[], Any] = lambda: None
        self._fingerprint: Any = None
        self._view: Tuple[Any, Any, Any] = (bool, None, None)  # Of the weight's memory.
        self._changes_are_visible = False
        self._weights_passed_over = 0
        self._have_led = WeakMap()  # By a first weight: how many of that optimizer's were trained.

    def install(self) -> None:
        # The engine's entry serves backward() and grad() alike, and TorchScript, which knows
        # those two by identity, never sees it.
        if hasattr(torch.autograd, "_engine_run_backward"):
            owner, name = torch.autograd, "_engine_run_backward"
        else:
            owner, name = torch.Tensor, "backward"  # type: ignore[assignment]
        self._hooks.patch("backward", owner, name, self._before_backward, self._after_backward)
        hooked = getattr(owner, name)
        self._backward = (owner, name, hooked, self._around_backward(hooked.__wrapped__, hooked))

        # Optimizer hooks run inside a profiler range, where the window may not open or close.
        optimizer: Any = torch.optim.Optimizer
        if not hasattr(optimizer, "_patch_step_function"):
            return  # Before torch 2.0, updates are found as hand-written ones are.
        self._hooks.patch(
            "optimizer",
            optimizer,
            "_patch_step_function",
            lambda args, kwargs: type(args[0]),
            lambda kind, result: self._watch_step(kind),
        )
        for kind in _subclasses(optimizer):  # In a notebook, some may have been built already.
            self._watch_step(kind)

    def watch_again(self) -> None:
        """When torch 2.1 first compiles, it takes the outermost wrapper off each `step`."""
        for kind, step in list(self._watched_steps.items()):
            if vars(kind).get("step") is step.__wrapped__:
                self._watch_step(kind)

    def _watch_step(self, kind: Any) -> None:
        """Goes around the range that torch puts on a class when it is first built."""
        bare: Any = vars(kind).get("step")
        if hasattr(bare, "hooked"):
            self._loop.inference.note_optimizer()
        if not getattr(bare, "hooked", False) or bare in self._watched_steps.values():
            return
        self._optimizer_built = True
        self._loop.leave_fast_path()
        step = self._around_update(bare)
        if not kind.__module__.startswith("torch."):  # The job's own may be pickled by value.
            step = PicklesAsOriginal(step, bare)
        self._watched_steps[kind] = step
        patches.replace(kind, "step", step)

    def _around_update(self, bare: Any) -> Any:
        loop, hooked = self._loop, self._hooks.wrap("optimizer", bare, self._before, self._after)

        @functools.wraps(bare)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return bare(optimizer, *args, **kwargs)
            try:
                key = 0 if loop.in_detail else id(_first_weight(optimizer))
                if self._in_optimizer or not (key == self._lead or key in self._others):
                    return hooked(optimizer, *args, **kwargs)
                self._in_optimizer = True
                try:
                    result = bare(optimizer, *args, **kwargs)
                finally:
                    self._in_optimizer = False
                if not (loop.end_fast_step() if key == self._lead else self._follows(key, None)):
                    self._hooks.attempt("optimizer", self._after, optimizer, None)
                return result
            except BaseException as error:
                hide_frames(error)
                raise

        return step

    def _around_backward(self, bare: Any, hooked: Any) -> Any:
        """The fast path of hand-written updates, each of which only the next pass shows."""
        loop = self._loop

        @functools.wraps(bare)
        def backward(*args: Any, **kwargs: Any) -> Any:
            try:
                weight = self._weight() if self._accumulates else None
                seen = None if weight is None else self._take_fingerprint(weight)
                updated = seen is None or seen != self._fingerprint
                if not (loop.end_fast_step() if updated else now_ns() < loop.fast_until_ns):
                    loop.leave_fast_path()
                    return hooked(*args, **kwargs)
                result = bare(*args, **kwargs)
                if seen is not None:  # A pass changes only the gradient, which a GPU's includes.
                    self._fingerprint = self._take_fingerprint(weight) if len(seen) == 2 else seen
                return result
            except BaseException as error:
                hide_frames(error)
                raise

        return backward

    def enter_fast_path(self) -> bool:
        by_hand = self._lead is None
        is_blind = self._optimizer_built or (self._accumulates and not self._changes_are_visible)
        if not self.is_regular or (by_hand and is_blind):
            return False
        self._set_backward(lambda hooked, fast: fast if by_hand else hooked.__wrapped__)
        return True

    def leave_fast_path(self) -> None:
        self._set_backward(lambda hooked, fast: hooked)

    def _set_backward(self, choose: Callable[[Any, Any], Any]) -> None:
        if self._backward is not None:
            owner, name, hooked, fast = self._backward
            # If someone else has replaced it since, theirs stays.
            if getattr(owner, name) in (hooked, fast, hooked.__wrapped__):
                setattr(owner, name, choose(hooked, fast))

    def weight(self) -> Any:
        """One of the tensors being trained, if any is known."""
        return self._weight()

    def is_fused(self) -> bool:
        optimizer = self._optimizer()
        return bool(
            optimizer and (optimizer.defaults.get("fused") or "Fused" in type(optimizer).__name__)
        )

    def optimizer_name(self) -> Optional[str]:
        optimizer = self._optimizer()
        return optimizer and type(optimizer).__name__

    def weights(self) -> List[Any]:
        """All that the leading optimizer trains, or else the one that is known."""
        groups = getattr(self._optimizer(), "param_groups", None) or [{"params": [self.weight()]}]
        return [each for group in groups for each in group["params"] if each is not None]

    def _before(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        if self._in_optimizer:
            return None  # A wrapper's inner optimizer, or a call of super().step().
        self._runtime.begin_training()
        self._loop.leave_fast_path()
        if self.in_backward:
            self.is_regular = False
        else:
            self._watch.adopt_thread()
        self.on_update(args[0])
        self._in_optimizer = True
        return args[0]

    def _after(self, optimizer: Any, result: Any) -> None:
        self._loop.leave_fast_path()
        self._in_optimizer = False
        if result is RAISED:
            return
        end_ns = now_ns()
        # Named by its weights, an optimizer that is built anew stays the same one.
        groups, weight = optimizer.param_groups, _first_weight(optimizer)
        if len(self._others) > MOST_OPTIMIZERS:
            self._others = {}
        key = id(weight)
        if key != self._lead:
            if self._lead is not None:
                if self._follows(key, end_ns):
                    self._runtime.after_update(None, False)
                    return
                self._note_trained(weight, groups)
                if self._others[key][1] is not None:  # Its first update was a step after all.
                    self._runtime.after_update(self._others[key][1], False)
            self._lead = key
        self._optimizer = weakref.ref(optimizer)
        if weight is not None:
            self._note_trained(weight, groups)
            self._weight = weakref.ref(weight)
        self._runtime.after_update(end_ns, False)

    def _note_trained(self, weight: Any, groups: List[Any]) -> None:
        if weight is None:
            return
        before = self._have_led.get(weight)
        now = sum(each.requires_grad for group in groups for each in group["params"])
        if before != now:
            self._have_led[weight] = now
            self._loop.begin_phase("model" if before is None else "trained weights")

    def _follows(self, key: int, end_ns: Optional[int]) -> bool:
        """An optimizer that runs twice while the leading one rests now marks the steps."""
        earlier, now = self._others.get(key), self._loop.calls_so_far()
        if earlier is not None and earlier[0] == now:
            return False
        self._others[key] = (now, None if earlier else end_ns)
        return True

    def _before_backward(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        if self.in_backward or self._watch.depth:
            self.is_regular &= self._lead is not None
            return None
        self._watch.adopt_thread()
        self.differentiates_twice |= len(args) > 3 and args[3] is True  # create_graph
        accumulates = kwargs.get("accumulate_grad", True)
        # Beside an optimizer, grad() computes penalties or attacks, and updates nothing.
        infers = self._lead is None and (accumulates or not self._optimizer_built)
        self._runtime.before_backward()
        if infers and self._weights_changed():
            self._runtime.after_update(now_ns(), True)
        elif infers and self._watch.steps:
            self._accumulates = True
        if infers and self._weight() is None:
            weight = _nearest_weight(args[0], self._weights_passed_over)
            if weight is not None:
                self._weight = weakref.ref(weight)
        if self.on_loss is not None and (accumulates or infers):
            self._hooks.attempt("loss", self.on_loss, args[0])
        self.in_backward = True
        return infers

    def _after_backward(self, infers: bool, result: Any) -> None:
        self.in_backward = False
        if infers and result is not RAISED and self._weight() is not None:
            self._fingerprint = self._take_fingerprint(self._weight())
        self._runtime.after_backward()

    def _weights_changed(self) -> bool:
        before, self._fingerprint = self._fingerprint, None
        if before is None:
            return False
        weight = self._weight()
        if weight is None:
            return True
        # Once the weights have diverged, an update leaves them as they were.
        if self._take_fingerprint(weight) != before or (len(before) == 3 and _has_diverged(weight)):
            self._changes_are_visible = True
            return True
        if not self._changes_are_visible and self._watch.backward_passes % PASSES_AWAITED == 0:
            self._weight = lambda: None  # This tensor may not be trained. Pick another.
            self._weights_passed_over += 1
        # On a GPU an update through `.data` leaves no sign that can be read without a sync.
        return weight.is_cuda and not (self._changes_are_visible or self._optimizer_built)

    def _take_fingerprint(self, weight: Any) -> Tuple[Any, ...]:
        """An update through `.data` does not raise the version, so this has some values as well."""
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

    def keep_update_visible(self) -> None:
        """Call this before undoing one that was made by hand."""
        if self.has_uncounted_update():
            self._fingerprint = ()

    def has_uncounted_update(self) -> bool:
        return self._lead is None and self._weights_changed()


def _first_weight(optimizer: Any) -> Any:
    """It may differ from call to call: ZeRO steps one optimizer once for each group."""
    groups = optimizer.param_groups
    return groups[0]["params"][0] if groups and groups[0]["params"] else None


def _subclasses(kind: Any) -> Set[Any]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


def _nearest_weight(outputs: Any, passed_over: int) -> Any:
    """A trained tensor close to the loss: such a one gets a gradient on every step."""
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


def _has_diverged(weight: Any) -> bool:
    return bool(weight.detach().view(-1)[:BYTES_COMPARED].isnan().any())
