"""Finds the step boundaries: one per update of the weights, however it is written."""

import weakref
from collections import deque
from typing import Any, Callable, Deque, Dict, List, Optional, Set, Tuple

import torch

from .. import patches
from ..clock import now_ns
from ..hooks import RAISED, Args, Hooks
from ..transparent import PicklesAsOriginal
from ..watch import Watch
from .cruise import NOBODY, Cruise

MOST_OPTIMIZERS = 4096
MOST_GRAPH_NODES = 2000
PASSES_AWAITED = 67  # A prime, so that it falls into step with no accumulation.


class Updates:
    def __init__(
        self,
        watch: Watch,
        hooks: Hooks,
        cruise: Cruise,
        before_backward: Callable[[], None],
        after_backward: Callable[[], None],
        after_update: Callable[[Optional[int], bool], None],
    ) -> None:
        self._watch = watch
        self._hooks = hooks
        self._cruise = cruise
        self._backward: Optional[Tuple[Any, str, Any, Any]] = None
        self._on_backward = before_backward
        self._on_backward_done = after_backward
        self._on_update = after_update
        self._optimizer_built = False
        self._watched_steps: Set[Any] = set()
        self.on_loss: Optional[Callable[[Any], None]] = None
        self.reset()

    def reset(self) -> None:
        self.in_backward = self.differentiates_twice = False
        # The id of the optimizer, while there has been just one call of one in a step.
        self.sole_optimizer = NOBODY
        self._is_sole = True
        self._in_optimizer = False
        self._lead: Optional[int] = None
        # For each other optimizer: the step at which it last ran, and when, if only once so far.
        self._others: Dict[int, Tuple[int, Optional[int]]] = {}
        self._weight: Callable[[], Any] = lambda: None
        self._optimizer: Callable[[], Any] = lambda: None
        self._fingerprint: Any = None
        self._changes_are_visible = False
        self._weights_passed_over = 0

    def install(self) -> None:
        # The engine's entry serves backward() and grad() alike, and TorchScript, which knows
        # those two by identity, never sees it.
        if hasattr(torch.autograd, "_engine_run_backward"):
            owner, name = torch.autograd, "_engine_run_backward"
        else:
            owner, name = torch.Tensor, "backward"  # type: ignore[assignment]
        self._hooks.patch("backward", owner, name, self._before_backward, self._after_backward)
        hooked = getattr(owner, name)
        cruising = self._cruise.around_backward(hooked.__wrapped__, hooked)
        self._backward = (owner, name, hooked, cruising)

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

    def _watch_step(self, kind: Any) -> None:
        """Goes around the range that torch puts on a class when it is first built."""
        bare: Any = vars(kind).get("step")
        if not getattr(bare, "hooked", False) or bare in self._watched_steps:
            return
        self._optimizer_built = True
        self._cruise.land()
        hooked = self._hooks.wrap("optimizer", bare, self._before, self._after)
        step = self._cruise.around_update(bare, hooked, self._after_cruising)
        if not kind.__module__.startswith("torch."):  # The job's own may be pickled by value.
            step = PicklesAsOriginal(step, bare)
        self._watched_steps.add(step)
        patches.replace(kind, "step", step)

    def can_cruise(self) -> bool:
        if self._lead is None:
            return self._is_sole and not self._optimizer_built
        return self.sole_optimizer != NOBODY

    def watch_backward(self, closely: bool) -> None:
        if self._backward is not None:
            owner, name, hooked, cruising = self._backward
            bare = hooked.__wrapped__
            # If someone else has replaced it since, theirs stays.
            if getattr(owner, name) in (hooked, cruising, bare):
                setattr(owner, name, hooked if closely else bare if self._lead else cruising)

    def _after_cruising(self, optimizer: Any) -> None:
        self._hooks.attempt("optimizer", self._after, optimizer, None)

    def weight(self) -> Any:
        """One of the tensors being trained, if any is known."""
        return self._weight()

    def weights(self) -> List[Any]:
        """All that the leading optimizer trains, or else the one that is known."""
        groups = getattr(self._optimizer(), "param_groups", None) or [{"params": [self.weight()]}]
        return [each for group in groups for each in group["params"] if each is not None]

    def _before(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        self._cruise.land()
        if self._in_optimizer or self.in_backward:
            self._is_sole = False
        if self._in_optimizer:
            return None  # A wrapper's inner optimizer, or a call of super().step().
        if not self.in_backward and not self._watch.is_training_thread():
            self._watch.adopt_thread()
        self._in_optimizer = True
        return args[0]

    def _after(self, optimizer: Any, result: Any) -> None:
        self._cruise.land()
        self._in_optimizer = False
        if result is RAISED:
            return
        end_ns = now_ns()
        # Named by its weights, an optimizer that is built anew stays the same one.
        groups = optimizer.param_groups
        weight = groups[0]["params"][0] if groups and groups[0]["params"] else None
        key = id(weight)
        if key != self._lead:
            if self._lead is None:
                self._watch.steps = 0  # Anything inferred so far was part of this first step.
            elif not self._takes_the_lead(key, end_ns):
                self._is_sole = False
                self._on_update(None, False)
                return
            self._lead, self._optimizer = key, weakref.ref(optimizer)
            if weight is not None:
                self._weight = weakref.ref(weight)
        self.sole_optimizer = id(optimizer) if self._is_sole else NOBODY
        self._on_update(end_ns, False)

    def _takes_the_lead(self, key: int, end_ns: int) -> bool:
        """An optimizer that runs twice while the leading one rests now marks the steps."""
        earlier = self._others.get(key)
        if earlier is None or earlier[0] != self._watch.steps:
            if len(self._others) > MOST_OPTIMIZERS:
                self._others.clear()
            self._others[key] = (self._watch.steps, None if earlier else end_ns)
            return False
        if earlier[1] is not None:
            self._on_update(earlier[1], False)  # Its first update was a step of its own after all.
        return True

    def _before_backward(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        if self.in_backward or self._watch.depth:
            self._is_sole = self._is_sole and self._lead is not None
            return None
        if not self._watch.is_training_thread():
            self._watch.adopt_thread()
        self.differentiates_twice |= len(args) > 3 and args[3] is True  # create_graph
        accumulates = kwargs.get("accumulate_grad", True)
        # Beside an optimizer, grad() computes penalties or attacks, and updates nothing.
        infers = self._lead is None and (accumulates or not self._optimizer_built)
        self._on_backward()
        if infers and self._weights_changed():
            self._on_update(now_ns(), True)
        elif infers and self._watch.steps:
            self._is_sole = False  # Gradients accumulate, so passes are not steps.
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
            self._fingerprint = _fingerprint(self._weight())
        self._on_backward_done()

    def _weights_changed(self) -> bool:
        before, self._fingerprint = self._fingerprint, None
        if before is None:
            return False
        weight = self._weight()
        if weight is None:
            return True
        # Once the weights have diverged, an update leaves them as they were.
        if _fingerprint(weight) != before or "nan" in str(before[-1]):
            self._changes_are_visible = True
            return True
        if not self._changes_are_visible and self._watch.backward_passes % PASSES_AWAITED == 0:
            self._weight = lambda: None  # This tensor may not be trained. Pick another.
            self._weights_passed_over += 1
        # On a GPU an update through `.data` leaves no sign that can be read without a sync.
        return weight.is_cuda and not (self._changes_are_visible or self._optimizer_built)

    def has_uncounted_update(self) -> bool:
        return self._lead is None and self._weights_changed()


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


def _fingerprint(weight: Any) -> Tuple[Any, ...]:
    if weight.is_cuda:
        gradient = weight.grad
        return weight._version, None if gradient is None else gradient._version
    if type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.device.type != "cpu":
        return (weight._version,)
    # An update through `.data` does not raise the version, so compare some values as well.
    values = weight.detach().reshape(-1)
    return weight._version, repr(values[:: max(values.numel() // 8, 1)].tolist())
