"""Hooks backward passes and optimizers, and reports each update of the weights."""

import weakref
from typing import Any, Callable, Dict, List, Optional, Set

import torch

from ...core.clock import now_ns
from ...core.hooks import RAISED, Args
from ...core.patches import lasting
from ...core.phases import Phases
from ...core.stacks import NO_STACK
from ...core.steps import ANNOUNCED, INFERRED, MOST_FOLLOWERS, Leader
from ...core.transparent import PicklesAsOriginal
from ...core.watch import Watch
from ...core.weak import WeakMap
from . import private_names
from .engine import EngineState
from .hand_updates import HandUpdates


class UpdateListener:
    def after_new_optimizer(self) -> None:
        raise NotImplementedError

    def begin_training(self) -> None:
        raise NotImplementedError

    def before_backward(self) -> None:
        raise NotImplementedError

    def after_backward(self) -> None:
        raise NotImplementedError

    def after_update(self, end_ns: Optional[int], inferred: int) -> None:
        """Note an update. `end_ns` is None for a second optimizer's, which is part of the step."""
        raise NotImplementedError


class Updates:
    def __init__(
        self, watch: Watch, phases: Phases, engine: EngineState, listener: UpdateListener
    ) -> None:
        self.optimizer_built_at = NO_STACK
        # For a trial: what a backward pass starts from, and an optimizer that is about to step.
        self.on_loss: Optional[Callable[[Any], None]] = None
        self.on_update: Optional[Callable[[Any], None]] = None
        # A fix changes an optimizer's options for one update, and returns what puts them back.
        self.change_options: Optional[Callable[[Any], Callable[[], None]]] = None
        self._restore_options: Optional[Callable[[], None]] = None
        self._watch, self._phases = watch, phases
        self._engine, self._listener = engine, listener
        self._watched_steps: Dict[Any, Any] = {}  # By the optimizer's class.
        self.reset()

    def reset(self) -> None:
        self._in_optimizer = self._steps_in_backward = False
        self._leader, self._by_hand = Leader(), HandUpdates()
        # For each optimizer that has followed: when it ran, if it has run only once.
        self._lone_updates_ns: Dict[int, Optional[int]] = {}
        self._optimizer: Callable[[], Any] = lambda: None
        self._weight: Callable[[], Any] = lambda: None
        self._trained = WeakMap()  # By a leader's first weight: how many of its weights train.

    def install(self) -> None:
        private_names.require("updates by hand")
        hooks, patch = self._watch.hooks, self._watch.hooks.patch
        owner: Any = torch.autograd
        name = "_engine_run_backward"
        if private_names.missing("backward"):
            owner, name = torch.Tensor, "backward"
        counting = (self._begin_pass, self._end_pass)
        hooks.patch_in_detail("backward", owner, name, *counting, unless=self._needs_passes)
        hooks.patch_in_detail("backward", owner, name, self._before_pass, self._after_pass)
        # torch's optimizer hooks run inside a profiler range, where no window may open or close.
        optimizer = torch.optim.Optimizer
        patch("optimizer", optimizer, "__init__", self._before_new, self._watch_step)
        patch("optimizer", optimizer, "__setstate__", lambda a, _: type(a[0]), self._watch_step)
        for kind in _subclasses(optimizer):  # In a notebook, some may have been built already.
            self._watch_step(kind)

    def _before_new(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        self.optimizer_built_at = self._watch.stacks.here()
        return type(args[0])

    def watch_again(self) -> None:
        """Restore the wrappers that torch 2.1 takes off each `step` when it first compiles."""
        for kind, step in list(self._watched_steps.items()):
            if vars(kind).get("step") is step.__wrapped__:
                self._watch_step(kind)

    def _watch_step(self, kind: Any, _result: Any = None) -> None:
        """Wrap a class's `step`, outside the profiler range that torch puts there at first use."""
        bare: Any = vars(kind).get("step")
        if hasattr(bare, "hooked"):
            self._listener.after_new_optimizer()
        if not getattr(bare, "hooked", False) or bare in self._watched_steps.values():
            return
        step = self._watch.hooks.wrap("optimizer", bare, self._before_step, self._after_step)
        if not kind.__module__.startswith("torch."):  # The job's own may be pickled by value.
            step = PicklesAsOriginal(step, bare)
        self._watched_steps[kind] = step
        lasting.replace(kind, "step", step)

    def weight(self) -> Any:
        """Return one of the tensors being trained, if any is known."""
        return self._by_hand.weight() if self._leader.key is None else self._weight()

    def weights(self) -> List[Any]:
        """Return all that the leading optimizer trains, or else the one tensor that is known."""
        groups = getattr(self._optimizer(), "param_groups", None) or [{"params": [self.weight()]}]
        return [each for group in groups for each in group["params"] if each is not None]

    def optimizer_facts(self) -> Dict[str, Any]:
        optimizer = self._optimizer()
        name = optimizer and type(optimizer).__name__
        is_fused = optimizer and (optimizer.defaults.get("fused") or "Fused" in name)
        return {"optimizer": name, "fused_optimizer": bool(is_fused)}

    def _before_step(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        if self._in_optimizer:
            return None  # A wrapper's inner optimizer, or a call of super().step().
        if self._leader.key is None:
            self._listener.begin_training()
        if self._engine.in_backward:
            self._steps_in_backward = True
        else:
            self._watch.spans.adopt_thread()
        if self.on_update is not None:
            self.on_update(args[0])
        if self.change_options is not None:
            self._restore_options = self.change_options(args[0])
        self._in_optimizer = True
        return args[0]

    def _after_step(self, optimizer: Any, result: Any) -> None:
        self._in_optimizer = False
        if self._restore_options is not None:
            self._restore_options()
            self._restore_options = None
        if result is RAISED:
            return
        # Named by its first weight, an optimizer that is built anew stays the same one, and one
        # that ZeRO steps once for each group is several.
        end_ns, groups, earlier = now_ns(), optimizer.param_groups, self._leader.key
        weight = groups[0]["params"][0] if groups and groups[0]["params"] else None
        key, lone = id(weight), self._lone_updates_ns
        if not self._leader.leads(key):
            if len(lone) > MOST_FOLLOWERS:
                lone.clear()
            lone[key] = None if key in lone else end_ns
            self._listener.after_update(None, ANNOUNCED)
            return
        if key != earlier or optimizer is not self._optimizer():
            self._optimizer = weakref.ref(optimizer)
            self._weight = self._weight if weight is None else weakref.ref(weight)
            self._count_trained()
            first_ns, lone[key] = lone.get(key), None
            if first_ns is not None:  # Its first update was a step after all.
                self._listener.after_update(first_ns, ANNOUNCED)
        else:
            self._watch.hooks.attempt_in_detail("optimizer", self._count_trained)
        self._listener.after_update(end_ns, ANNOUNCED)

    def after_step(self) -> None:
        self._by_hand.look_again()  # A trial may now rewind the weights.

    def _count_trained(self) -> None:
        """Begin a phase if the optimizer is a new model's, or layers have been unfrozen."""
        weight = self._weight()
        if weight is None or self._optimizer() is None:
            return
        before, now = self._trained.get(weight), sum(n.requires_grad for n in self.weights())
        if before != now:
            self._trained[weight] = now
            self._phases.begin("model" if before is None else "trained weights")

    def _needs_passes(self) -> bool:
        """Whether steps can be counted only by following every backward pass."""
        return self._leader.key is None or self._steps_in_backward

    def _begin_pass(self, args: Args, kwargs: Dict[str, Any]) -> Optional[bool]:
        engine = self._engine
        if engine.in_backward or self._watch.spans.depth:
            return None
        accumulates = kwargs.get("accumulate_grad", True)
        # Beside an optimizer, grad() computes penalties or attacks, and updates nothing.
        by_hand = self._leader.key is None and bool(accumulates or not self._watched_steps)
        if by_hand and self._by_hand.has_updated(bool(self._watched_steps)):
            self._listener.after_update(now_ns(), INFERRED)
        if self._leader.key is None and self._by_hand.weight() is None:
            self._listener.begin_training()
            if by_hand:
                self._by_hand.choose_weight(args[0])
        if self.on_loss is not None and (accumulates or by_hand):
            self._watch.hooks.attempt("loss", self.on_loss, args[0])
        engine.in_backward = True
        return by_hand

    def _end_pass(self, by_hand: bool, result: Any) -> None:
        self._engine.in_backward = False
        if by_hand and result is not RAISED:
            self._by_hand.after_backward()

    def _before_pass(self, args: Args, _kwargs: Dict[str, Any]) -> Optional[bool]:
        if self._engine.in_backward or self._watch.spans.depth:
            return None
        self._watch.spans.adopt_thread()
        self._engine.differentiates_twice |= len(args) > 3 and args[3] is True  # create_graph
        self._listener.before_backward()
        return True

    def _after_pass(self, _token: bool, _result: Any) -> None:
        self._listener.after_backward()

    def keep_update_visible(self) -> None:
        """Remember an update by hand that has not been counted, before a replay undoes it."""
        self._by_hand.keep_visible(bool(self._watched_steps))

    def has_uncounted_update(self) -> bool:
        return self._leader.key is None and self._by_hand.has_updated(bool(self._watched_steps))


def _subclasses(kind: Any) -> Set[Any]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))
