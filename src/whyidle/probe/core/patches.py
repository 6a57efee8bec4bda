"""Makes each change to the job's process, and remembers how to undo it."""

import contextlib
import functools
import os
import sys
from typing import Any, Callable, List, Tuple

from .transparent import wraps

Action = Callable[[], Any]
_INHERITED = object()


class Patches:
    """A group of changes that are undone together, such as those of one fix."""

    def __init__(self) -> None:
        self._undoings: List[Action] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module, a class or an object."""
        before = vars(owner).get(name, _INHERITED)
        setattr(owner, name, value)

        def undo() -> None:
            now = vars(owner).get(name)
            # If the job has replaced it since, the job's stays, around a hook that does nothing.
            if now is value or getattr(now, "__wrapped__", None) is before:
                delattr(owner, name) if before is _INHERITED else setattr(owner, name, before)

        self.on_undo(undo)

    def replace_everywhere(self, original: Any, value: Any) -> None:
        """Replace a function in its own module, and in each one that has imported it."""
        for module in [each for each in list(sys.modules.values()) if type(each) is type(sys)]:
            for name in [name for name, each in list(vars(module).items()) if each is original]:
                self.replace(module, name, value)

    def assign(self, owner: Any, name: str, value: Any) -> None:
        """Change a setting, which may be a property."""
        self.on_undo(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def append(self, items: List[Any], item: Any) -> None:
        items.append(item)
        self.on_undo(lambda: items.remove(item))

    def on_undo(self, action: Action) -> None:
        self._undoings.append(action)

    def undo(self) -> None:
        while self._undoings:
            with contextlib.suppress(Exception):
                self._undoings.pop()()


# Those of the adapters and the sandbox. Only a notebook's probe is ever removed.
lasting = Patches()
_on_fork: List[Tuple[Action, Action]] = []
_forks_are_followed = False


def on_fork(before: Action, in_child: Action) -> None:
    """Run these actions around each fork, until the probe is removed."""
    global _forks_are_followed
    lasting.append(_on_fork, (before, in_child))
    # Python cannot forget such a callback, so it gets one that reads the list.
    if not _forks_are_followed and hasattr(os, "register_at_fork"):
        _forks_are_followed = True
        os.register_at_fork(
            before=lambda: [each[0]() for each in _on_fork],
            after_in_child=lambda: [each[1]() for each in _on_fork],
        )


class Interceptor:
    """Lets a fix take over a function's calls, although the job has imported it by name."""

    def around(self, call: Action) -> Any:
        """Make the call. A fix replaces this method while it is on."""
        return call()

    def wrap(self, original: Any) -> Any:
        @wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return self.around(functools.partial(original, *args, **kwargs))

        return intercepted
