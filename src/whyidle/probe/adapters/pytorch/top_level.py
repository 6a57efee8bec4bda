"""Picks out each call of a module that no other module made, at no cost to the calls inside it.

The module hook finds such a module, and is not listened to while that runs. The module's class then
gets a wrapper, since a hook on the module itself could end up in a checkpoint.
"""

import sys
from typing import Any, Dict, Optional

import torch

from ...core.hooks import RAISED, Args
from ...core.patches import Patches, lasting
from ...core.transparent import PicklesAsOriginal, wraps
from ...core.watch import Watch
from .module_hook import ModuleHook

LABEL = "model calls"
MOST_CLASSES = 32
is_tracing = getattr(torch.jit, "is_tracing", bool)


class TopLevelListener:
    def wants(self, module: Any) -> bool:
        """Whether this module counts. If not, the modules that it calls are at the top level."""
        return True

    def before(self, module: Any, args: Args) -> None:
        """Note a call that is about to run. Any keyword arguments are the last of `args`."""

    def after(self, module: Any, result: Any) -> None:
        """Note a call that has returned."""


class TopLevelCalls:
    def __init__(self, watch: Watch, hook: ModuleHook) -> None:
        self._watch, self._hook = watch, hook
        self._listener: Optional[TopLevelListener] = None
        self._wrapped: Dict[type, Patches] = {}
        self._running: Any = None
        self._unwrapped_frame = 0  # The id of one, while a call that no wrapper saw is running.
        hook.on_suspend = self._before_compile
        lasting.on_undo(self.stop)

    def listen(self, listener: TopLevelListener, module: Any = None, args: Args = ()) -> None:
        """Tell this listener from now on, beginning with any call that is about to run."""
        self._listener, self._running = listener, None
        self._search() if module is None else self._notice(module, args)

    def pause(self) -> None:
        self._listener = self._running = None
        self._hook.before.discard(self._notice)
        self._hook.after.discard(self._after_unwrapped)

    def stop(self) -> None:
        """Pause, and give the classes back as they were."""
        self.pause()
        self._unwrap()

    def _unwrap(self, but: Any = None) -> None:
        for kind in [each for each in self._wrapped if each is not but]:
            self._wrapped.pop(kind).undo()

    def _before_compile(self) -> None:
        # The compiler would trace a wrapper inside what it compiles.
        self._unwrap(but=type(self._running))
        if self._unwrapped_frame:
            self._end(RAISED)  # The hook that would have seen its end is gone.

    def _search(self) -> None:
        if self._listener is not None:
            self._hook.before.add(LABEL, self._notice)

    def _is_heard(self, module: Any) -> bool:
        watch = self._watch
        if self._listener is None or not watch.hooks.is_active or watch.spans.depth:
            return False
        if (self._running is not None and not self._has_raised()) or is_tracing():
            return False
        is_ours = watch.spans.is_training_thread() or not watch.steps.count
        return is_ours and self._listener.wants(module)

    def _has_raised(self) -> bool:
        """Whether the unwrapped call has ended by raising, which no hook is told of."""
        frame: Any = sys._getframe(1) if self._unwrapped_frame else None
        while frame is not None and id(frame) != self._unwrapped_frame:
            frame = frame.f_back
        is_gone = bool(self._unwrapped_frame) and frame is None
        return is_gone and self._watch.spans.is_training_thread()

    def _notice(self, module: Any, args: Args) -> None:
        if not (self._is_heard(module) and self._begin(module, args)):
            return
        self._hook.after.add(LABEL, self._after_unwrapped)
        if not self._hook.is_suspended:
            self._wrap(type(module))
            frame: Any = sys._getframe(1)
            while frame.f_back and frame.f_code.co_filename != torch.nn.modules.module.__file__:
                frame = frame.f_back
            self._unwrapped_frame = id(frame)

    def _after_unwrapped(self, module: Any, result: Any) -> None:
        if module is self._running:
            self._hook.after.discard(self._after_unwrapped)
            self._end(result)

    def _begin(self, module: Any, args: Args) -> bool:
        self._hook.before.discard(self._notice)
        listener, self._running, self._unwrapped_frame = self._listener, module, 0
        assert listener is not None
        self._watch.spans.activity += 1
        self._watch.hooks.attempt(LABEL, listener.before, module, args)
        return self._running is module

    def _end(self, result: Any) -> None:
        hooks = self._watch.hooks
        module, self._running, self._unwrapped_frame = self._running, None, 0
        if self._listener is not None and module is not None and result is not RAISED:
            hooks.attempt(LABEL, self._listener.after, module, result)
        self.stop() if LABEL in hooks.failed else self._search()

    def _wrap(self, kind: Any) -> None:
        if kind in self._wrapped or len(self._wrapped) >= MOST_CLASSES:
            return
        own, inherited = vars(kind).get("__call__"), kind.__call__
        attempt, is_compiling = self._watch.hooks.attempt, self._watch.hooks.is_compiling

        @wraps(inherited)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            # Looked up each time, since a tracer replaces the one that all modules share.
            bare = own.__get__(module, kind) if own else super(kind, module).__call__  # type: ignore[misc]
            if self._running is not None and not self._unwrapped_frame:
                return bare(*args, **kwargs)
            if is_compiling() or not attempt(LABEL, self._is_heard, module):
                return bare(*args, **kwargs)
            if not self._begin(module, (*args, kwargs) if kwargs else args):
                return bare(*args, **kwargs)
            result = RAISED
            try:
                result = bare(*args, **kwargs)
                return result
            finally:
                self._end(result)

        self._wrapped[kind] = Patches()
        self._wrapped[kind].replace(kind, "__call__", PicklesAsOriginal(call, inherited))
