"""Finds the modules that the training loop calls itself, and runs them through the fixes' wrappers.

A wrapper goes where `Module.compile` puts its own, which torch leaves out of pickles and copies.
"""

import functools
import weakref
from typing import Any, Callable, Dict, List, Set, Tuple

import torch

from ...adapters.pytorch import private_names
from ...adapters.pytorch.engine import EngineState
from ...adapters.pytorch.module_hook import ModuleHook
from ...core.fix import Fix, FixSet, first_line
from ...core.hooks import came_from_signal_handler
from ...core.inference import Inference
from ...core.patches import Patches
from ...core.stacks import NO_STACK
from ...core.transparent import wraps
from ...core.watch import Watch
from .job import TorchJob, is_stepping

Call = Callable[..., Any]
LABEL = "model search"
MOST_ROOTS = 32


def autocast_state(device: str) -> Tuple[Any, bool]:
    """Return the arguments that make `torch.autocast` repeat what is in force."""
    if hasattr(torch, "get_autocast_dtype"):  # From torch 2.4.
        return torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    if device == "cpu":
        return torch.get_autocast_cpu_dtype(), torch.is_autocast_cpu_enabled()
    return torch.get_autocast_gpu_dtype(), torch.is_autocast_enabled()


def is_under_autocast() -> bool:
    return autocast_state("cpu")[1] or autocast_state("cuda")[1]


class Roots:
    def __init__(
        self,
        watch: Watch,
        inference: Inference,
        fixes: FixSet,
        hook: ModuleHook,
        engine: EngineState,
    ) -> None:
        self.stack = NO_STACK  # Where the largest one is called.
        self.replicated: Set[int] = set()  # Of the modules inside a DistributedDataParallel.
        self.under_autocast = False
        self._watch, self._inference, self._fixes = watch, inference, fixes
        self._hook, self._engine = hook, engine
        self._found: Dict[int, Any] = {}
        self._inner: Set[int] = set()
        self._most_weights = 0
        self._wrappers, self._search_patches = Patches(), Patches()
        # By a module's id, and the fixes around it from the innermost out.
        self._calls: Dict[Tuple[Any, ...], Call] = {}

    def search(self) -> None:
        """Note the modules that are called until the first step has ended."""
        self._hook.before.add(LABEL, self._note_call)
        self._search_patches.on_undo(lambda: self._hook.before.discard(self._note_call))
        if hasattr(torch.nn.Module, "compile"):  # No hook hears of such a module's calls.
            owner, before = torch.nn.Module, lambda args, kwargs: self._note(args[0])
            self._watch.hooks.patch(LABEL, owner, "compile", before, patches=self._search_patches)

    def _note_call(self, module: Any, _args: Any) -> None:
        if self._watch.steps.count and not self._inference.is_in_doubt:
            self._search_patches.undo()
        elif self._watch.spans.is_outermost() and not self._engine.in_backward:
            self.under_autocast |= is_under_autocast()
            infers = self._inference.is_possible and self._inference.is_settled
            if torch.is_grad_enabled() or infers:
                self._note(module)

    def _note(self, module: Any) -> None:
        if id(module) in self._found or id(module) in self._inner:
            return
        with_gradients = torch.is_grad_enabled()
        trained = (n for n in module.parameters() if n.requires_grad or not with_gradients)
        weights = sum(1 if torch.nn.parameter.is_lazy(each) else each.numel() for each in trained)
        if weights:
            self._inner.update(id(each) for each in module.modules() if each is not module)
            self._found = {key: n for key, n in self._found.items() if key not in self._inner}
            if len(self._found) < MOST_ROOTS:
                self._found[id(module)] = weakref.ref(module)
        if weights > self._most_weights:
            self._most_weights, self.stack = weights, self._watch.stacks.here()

    def modules(self) -> List[Any]:
        modules = [each() for each in self._found.values() if each() is not None]
        for index, module in enumerate(modules):
            # Its own Python arms the all-reduce, and must run once in each step.
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                modules[index] = module.module
                self.replicated.add(id(module.module))
        return modules

    def rewrap(self) -> None:
        """Put the wrappers of the fixes that are on around each root, and no others."""
        self._wrappers.undo()
        calls = [(module, self._wrapped_call(module)) for module in self.modules()]
        self._wrappers.undo()  # A fix that gave up meanwhile has been here too.
        for module, call in calls if self._model_fixes() else ():
            self._wrappers.replace(module, "_compiled_call_impl", call)

    def _model_fixes(self) -> List["ModelFix"]:
        return [each for each in self._fixes.all if isinstance(each, ModelFix) and each.wraps_calls]

    def _wrapped_call(self, module: Any) -> Call:
        key: Tuple[Any, ...] = (id(module),)
        # Without the partial, Dynamo skips a root whose class is torch's own.
        call: Call = module._compiled_call_impl or functools.partial(module._call_impl)
        fixes = self._model_fixes()
        for fix in fixes:
            key += (fix,)
            if key not in self._calls:
                self._calls[key] = fix.guarded(module, call)
            call = self._calls[key]
        is_compiled = any(fix.compiles and fix.wraps_calls for fix in fixes)
        return self._hook.around_compiled(module, call) if is_compiled else call

    def forget(self, fix: "ModelFix") -> None:
        self._calls = {key: call for key, call in self._calls.items() if fix not in key}


class ModelFix(Fix[TorchJob]):
    """Changes how the model is called in training. Evaluation, which no trial has seen, stays."""

    compiles = wraps_calls = False

    def apply(self) -> None:
        private_names.require("model fixes")
        self.patches.on_undo(self.job.roots.rewrap)
        self.patches.assign(self, "wraps_calls", True)
        self.job.roots.rewrap()

    def release(self) -> None:
        self.job.roots.forget(self)

    def line(self) -> int:
        return self.job.roots.stack

    def changed_call(self, module: Any, call: Call) -> Call:
        """Return what runs in place of a module's call while the fix is on."""
        raise NotImplementedError

    def guarded(self, module: Any, call: Call) -> Call:
        """Return the changed call, made to give up and call the plain one if it raises."""
        try:
            changed = self.changed_call(module, call)
        except Exception as error:
            self.give_up(first_line(error))
            return call

        @wraps(call, self.watch.hooks.is_compiling)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not (self.is_on and is_stepping(self.job.inference)):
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
