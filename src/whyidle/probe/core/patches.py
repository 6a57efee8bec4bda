"""Remembers each change that the probe makes to this process, so that all can be undone."""

import contextlib
import os
from typing import Any, Callable, List, Tuple

_INHERITED = object()
_undoings: List[Callable[[], Any]] = []
_on_fork: List[Tuple[Callable[[], Any], Callable[[], Any]]] = []
_forks_are_followed = False


def replace(owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)

    def undo() -> None:
        now = vars(owner).get(name)
        # If someone else has replaced it since, theirs stays, around a hook that does nothing.
        if now is value or getattr(now, "__wrapped__", None) is before:
            delattr(owner, name) if before is _INHERITED else setattr(owner, name, before)

    _undoings.append(undo)


def append(items: List[Any], item: Any) -> None:
    items.append(item)
    _undoings.append(lambda: items.remove(item))


def on_undo(action: Callable[[], Any]) -> None:
    _undoings.append(action)


def on_fork(before: Callable[[], Any], in_child: Callable[[], Any]) -> None:
    """Python cannot forget such a callback, so it is given one that may come to do nothing."""
    global _forks_are_followed
    append(_on_fork, (before, in_child))
    if not _forks_are_followed and hasattr(os, "register_at_fork"):
        _forks_are_followed = True
        os.register_at_fork(
            before=lambda: [each[0]() for each in _on_fork],
            after_in_child=lambda: [each[1]() for each in _on_fork],
        )


def undo_all() -> None:
    while _undoings:
        with contextlib.suppress(Exception):
            _undoings.pop()()
