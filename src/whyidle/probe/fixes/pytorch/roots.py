"""Finds the modules that the training loop calls itself, and runs them through a wrapper.

The wrapper goes where `Module.compile` puts its own, which torch leaves out of pickles and copies.
"""

import functools
import weakref
from typing import Any, Callable, Dict, List, Set, Tuple

import torch

from ...core.fix import Fix, first_line
from ...core.hooks import came_from_signal_handler
from ...core.stacks import NO_STACK
from ...core.transparent import wraps

Call = Callable[..., Any]
MOST_ROOTS = 32


class Roots:
    def __init__(self, loop: Any) -> None:
        self.stack = NO_STACK  # Where the largest one is called.
        self.replicated: Set[int] = set()  # Of the modules inside a DistributedDataParallel.
        self.under_autocast = False
        self.observes_calls = False
        self.fixes: List[ModelFix] = []
        self._loop = loop
        # By a module's id, and the fixes around it from the innermost out.
        self._calls: Dict[Tuple[Any, ...], Any] = {}
        self._found: Dict[int, Any] = {}
        self._most_weights = 0
        self._depth = 0
        self._plain_call: Any = None
        self._has_searched = False

    def search(self) -> None:
        if self._plain_call is None:
            self._plain_call = torch.nn.Module.__call__
            self._loop.hooks.patch("fix", torch.nn.Module, "__call__", self._enter, self._leave)

    def _enter(self, args: Any, _kwargs: Any) -> Any:
        module, watch = args[0], self._loop.watch
        if watch.depth or not watch.is_training_thread():
            return None
        is_new = id(module) not in self._found and len(self._found) < MOST_ROOTS
        if not self._depth and is_new and (torch.is_grad_enabled() or self._infers()):
            with_gradients = torch.is_grad_enabled()
            trained = (n for n in module.parameters() if n.requires_grad or not with_gradients)
            weights = sum(each.numel() for each in trained)
            if weights:
                self._found[id(module)] = weakref.ref(module)
            if weights > self._most_weights:
                self._most_weights, self.stack = weights, watch.here()
        self.under_autocast |= torch._C._is_any_autocast_enabled()
        self._depth += 1
        return True

    def _infers(self) -> bool:
        inference = self._loop.inference
        return bool(inference.is_possible and inference.is_settled)

    def _leave(self, _token: Any, _result: Any) -> None:
        self._depth -= 1

    def end_search(self) -> None:
        if self._plain_call is not None and not self._has_searched:
            self._has_searched = True
            torch.nn.Module.__call__ = self._plain_call  # type: ignore[method-assign]

    def modules(self) -> List[Any]:
        modules = [each() for each in self._found.values() if each() is not None]
        for index, module in enumerate(modules):
            # Its own Python arms the all-reduce, and must run once in each step.
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                modules[index] = module.module
                self.replicated.add(id(module.module))
        return modules

    def rewrap(self) -> None:
        """A fix that is off leaves no wrapper, so that it costs the other arm nothing."""
        fixes = sorted((each for each in self.fixes if each.is_on), key=lambda each: -each.depth)
        for module in self.modules():
            key: Tuple[Any, ...] = (id(module),)
            own = self._calls.setdefault(key, module._compiled_call_impl)
            # Without the partial, Dynamo skips a root whose class is torch's own.
            call = own or functools.partial(module._call_impl)
            for fix in fixes:
                key += (fix,)
                if key not in self._calls:
                    self._calls[key] = fix.guarded(module, call)
                call = self._calls[key]
            if self.observes_calls:
                call = self._observed(module, call)
            module._compiled_call_impl = call if fixes or self.observes_calls else own

    def forget(self, fix: "ModelFix") -> None:
        self._calls = {key: call for key, call in self._calls.items() if fix not in key}

    def _observed(self, module: Any, call: Call) -> Call:
        """In place of the probe's global hook, which the compiler would trace."""
        forwards = self._loop.runtime.forwards
        self._loop.runtime.before_compile()
        self._loop.runtime.top_level.before_compile(module)

        @wraps(call, self._loop.hooks.is_compiling)
        def run(*args: Any, **kwargs: Any) -> Any:
            if forwards.looking:
                forwards.before_call(module, (*args, kwargs) if kwargs else args)
            result = call(*args, **kwargs)
            forwards.after_call()
            return result

        return run


class ModelFix(Fix):
    """Changes how the model is called in training. Evaluation, which no trial has seen, stays."""

    depth = 0  # The deepest is nearest to the model.

    @classmethod
    def prepare(cls, loop: Any) -> None:
        loop.runtime.roots.search()

    def after_first_step(self) -> None:
        self.stack = self.loop.runtime.roots.stack
        self.loop.runtime.roots.fixes.append(self)
        super().after_first_step()

    def turn(self, on: bool) -> None:
        super().turn(on)
        self.loop.runtime.roots.rewrap()

    def release(self) -> None:
        self.loop.runtime.roots.forget(self)

    def changed_call(self, module: Any, call: Call) -> Call:
        raise NotImplementedError

    def guarded(self, module: Any, call: Call) -> Call:
        try:
            changed = self.changed_call(module, call)
        except Exception as error:
            self.give_up(first_line(error))
            return call

        @wraps(call, self.loop.hooks.is_compiling)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not (self.is_on and self.loop.runtime.is_stepping()):
                return call(*args, **kwargs)
            try:
                return changed(*args, **kwargs)
            except Exception as error:
                # A checkpoint ends its recomputation by raising.
                if came_from_signal_handler(error) or "StopRecomputation" in type(error).__name__:
                    raise
                reason = first_line(error)
            result = call(*args, **kwargs)  # If this raises too, the error is the job's own.
            self.give_up(reason)
            return result

        return run
