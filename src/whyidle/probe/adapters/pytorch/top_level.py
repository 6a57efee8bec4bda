"""Sees each call of a module that no other module made, at no cost to the calls inside it.

A global hook finds such a module, and is out while that runs. Its class then gets a wrapper, since
a hook on the module itself could end up in a checkpoint.
"""

import sys
from typing import Any, Dict, Optional, Tuple

import torch

from ...core import patches
from ...core.hooks import RAISED, Args
from ...core.transparent import PicklesAsOriginal, wraps

HOOK_ID = -2  # torch numbers its own handles from zero.
MOST_CLASSES = 32
_registry = torch.nn.modules.module
PRE_HOOKS: Dict[int, Any] = getattr(_registry, "_global_forward_pre_hooks", {})
POST_HOOKS: Dict[int, Any] = getattr(_registry, "_global_forward_hooks", {})


class Listener:
    def wants(self, module: Any) -> bool:
        """If not, the modules that it calls are taken to be at the top level."""
        return True

    def before(self, module: Any, args: Args) -> None:
        """Any keyword arguments are the last of `args`."""

    def after(self, module: Any, result: Any) -> None:
        pass


class TopLevelCalls:
    def __init__(self, loop: Any) -> None:
        self._loop, self._watch = loop, loop.watch
        self._listener: Optional[Listener] = None
        self._wrapped: Dict[type, Tuple[Any, Any]] = {}  # What each class had, and has now.
        self._running: Any = None
        self._unwrapped_frame = 0  # The id of one, while a call that no wrapper saw is running.
        self._may_hook = True
        patches.on_undo(self.stop)

    def listen(self, listener: Listener, module: Any = None, args: Args = ()) -> None:
        """From another global hook, give the call that is about to run."""
        self._listener, self._running = listener, None
        if module is None:
            self._search()
        else:
            self._notice(module, args)

    def pause(self) -> None:
        self._listener = self._running = None
        PRE_HOOKS.pop(HOOK_ID, None)
        POST_HOOKS.pop(HOOK_ID, None)

    def stop(self, but: Any = None) -> None:
        """Gives the classes back as they were."""
        if but is None:
            self.pause()
        for kind in [each for each in self._wrapped if each is not but]:
            own, wrapper = self._wrapped.pop(kind)
            if vars(kind).get("__call__") is wrapper:
                setattr(kind, "__call__", own) if own else delattr(kind, "__call__")

    def before_compile(self, model: Any = None) -> None:
        """The compiler would trace a global hook, or a wrapper inside what it compiles."""
        self._may_hook = False
        PRE_HOOKS.pop(HOOK_ID, None)
        POST_HOOKS.pop(HOOK_ID, None)
        if self._unwrapped_frame:
            self._running, self._unwrapped_frame = None, 0
        outermost = self._running if model is None else model
        self.stop(but=type(outermost))

    def around_compiled(self, model: Any, args: Args) -> bool:
        """For a model from torch.compile, whose caller gives the result to `end`."""
        if self._running is None and (self._may_hook or self._wrapped):
            self.before_compile(model)
        return self._is_heard(model) and self._begin(model, args)

    def _search(self) -> None:
        if self._listener is not None and self._may_hook:
            PRE_HOOKS[HOOK_ID] = self._notice

    def _is_heard(self, module: Any) -> bool:
        watch = self._watch
        if self._listener is None or not watch.active or watch.depth:
            return False
        if (self._running is not None and not self._has_raised()) or torch._C._get_tracing_state():
            return False
        return (watch.is_training_thread() or not watch.steps) and self._listener.wants(module)

    def _has_raised(self) -> bool:
        frame: Any = sys._getframe(1) if self._unwrapped_frame else None
        while frame is not None and id(frame) != self._unwrapped_frame:
            frame = frame.f_back
        return bool(self._unwrapped_frame) and frame is None and self._watch.is_training_thread()

    def _notice(self, module: Any, args: Args) -> None:
        if not self._watch.active:
            return self.pause()
        self._loop.hooks.attempt("model calls", self._follow_unwrapped, module, args)
        return self.stop() if "model calls" in self._loop.hooks.failed else None

    def _follow_unwrapped(self, module: Any, args: Args) -> None:
        if self._loop.hooks.is_compiling():
            return
        if self._is_heard(module) and self._begin(module, args):
            self._wrap(type(module))
            frame: Any = sys._getframe(1)
            while frame.f_back and frame.f_code.co_filename != _registry.__file__:
                frame = frame.f_back
            self._unwrapped_frame, POST_HOOKS[HOOK_ID] = id(frame), self._after_unwrapped

    def _after_unwrapped(self, module: Any, _args: Args, result: Any) -> None:
        if module is self._running:
            POST_HOOKS.pop(HOOK_ID, None)
            self.end(result)

    def _begin(self, module: Any, args: Args) -> bool:
        PRE_HOOKS.pop(HOOK_ID, None)
        listener, self._running, self._unwrapped_frame = self._listener, module, 0
        assert listener is not None
        self._watch.activity += 1
        self._loop.hooks.attempt("model calls", listener.before, module, args)
        return self._running is module

    def end(self, result: Any) -> None:
        module, self._running, self._unwrapped_frame = self._running, None, 0
        if self._listener is not None and module is not None and result is not RAISED:
            self._loop.hooks.attempt("model calls", self._listener.after, module, result)
        self.stop() if "model calls" in self._loop.hooks.failed else self._search()

    def _wrap(self, kind: Any) -> None:
        if kind in self._wrapped or len(self._wrapped) >= MOST_CLASSES:
            return
        own, inherited = vars(kind).get("__call__"), kind.__call__
        attempt, is_compiling = self._loop.hooks.attempt, self._loop.hooks.is_compiling

        @wraps(inherited)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            # Looked up each time, since a tracer replaces the one that all modules share.
            bare = own.__get__(module, kind) if own else super(kind, module).__call__  # type: ignore[misc]
            if self._running is not None and not self._unwrapped_frame:
                return bare(*args, **kwargs)
            if is_compiling() or not attempt("model calls", self._is_heard, module):
                return bare(*args, **kwargs)
            if not self._begin(module, (*args, kwargs) if kwargs else args):
                return bare(*args, **kwargs)
            result = RAISED
            try:
                result = bare(*args, **kwargs)
                return result
            finally:
                self.end(result)

        self._wrapped[kind] = own, PicklesAsOriginal(call, inherited)
        kind.__call__ = self._wrapped[kind][1]
