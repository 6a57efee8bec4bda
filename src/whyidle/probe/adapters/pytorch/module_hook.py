"""The probe's one global module hook, which tells whoever has asked of each call of a module.

It costs 4 µs for every submodule, so it is in place only while someone listens. It leaves nothing
on the model, and so nothing in a checkpoint.
"""

from typing import Any, Callable, Dict

import torch

from ...core.hooks import Args, Hooks
from ...core.patches import lasting
from . import private_names

HOOK_ID = -1  # torch numbers its own handles from zero.
Listener = Callable[[Any, Any], Any]  # It gets the module, and its arguments or its result.


class Listeners:
    """Those who hear of each call before it runs, or else after it."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._labels: Dict[Listener, str] = {}
        self._registry: Dict[int, Any] = {}

    def add(self, label: str, listener: Listener) -> None:
        if label not in self._hooks.failed:
            self._labels[listener] = label
            self._registry[HOOK_ID] = self.tell

    def discard(self, listener: Listener) -> None:
        self._labels.pop(listener, None)
        if not self._labels:
            self._registry.pop(HOOK_ID, None)

    def register_in(self, registry: Dict[int, Any]) -> None:
        """Move the hook to this table of torch's or, to take it out, to an empty one."""
        self._registry.pop(HOOK_ID, None)
        self._registry = registry
        if self._labels:
            registry[HOOK_ID] = self.tell

    def tell(self, module: Any, args: Args, *result: Any) -> None:
        hooks = self._hooks
        if hooks.is_compiling():
            return
        for listener, label in list(self._labels.items()):
            if not hooks.is_active or label in hooks.failed:
                self.discard(listener)
            elif listener in self._labels:  # An earlier one may have removed it.
                hooks.attempt(label, listener, module, result[0] if result else args)


class ModuleHook:
    def __init__(self, hooks: Hooks) -> None:
        self.before, self.after = Listeners(hooks), Listeners(hooks)
        self.is_suspended = False
        self.on_suspend: Callable[[], None] = lambda: None
        self._hooks = hooks

    def install(self) -> None:
        private_names.require("module hook")
        self.resume()
        lasting.on_undo(self.suspend)

    def resume(self) -> None:
        registry = torch.nn.modules.module
        self.is_suspended = False
        self.before.register_in(registry._global_forward_pre_hooks)
        self.after.register_in(registry._global_forward_hooks)

    def suspend(self) -> None:
        """Take the hook out, since torch.compile would trace it and guard on its presence.

        Listeners then hear only of compiled models, through `before_compiled` and `after_compiled`.
        """
        if not self.is_suspended:
            self.is_suspended = True
            self.before.register_in({})
            self.after.register_in({})
            self.on_suspend()

    def before_compiled(self, args: Args, kwargs: Dict[str, Any]) -> Args:
        """Tell of a compiled model's call. `args` begins with the model."""
        self.suspend()
        self.before.tell(args[0], (*args[1:], kwargs) if kwargs else args[1:])
        return args

    def after_compiled(self, args: Args, result: Any) -> None:
        self.after.tell(args[0], (), result)

    def around_compiled(self, module: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a compiled stand-in for a module's call, so that listeners hear of it."""

        def before(args: Args, kwargs: Dict[str, Any]) -> Args:
            return self.before_compiled((module, *args), kwargs)

        return self._hooks.wrap("forward", call, before, self.after_compiled)
