"""Wraps a framework's functions so that an error of ours never reaches the job."""

import functools
import inspect
import signal
import traceback
from typing import Any, Callable, Dict, Optional, Set, Tuple

from . import patches
from .transparent import hide_frames
from .watch import Watch

Args = Tuple[Any, ...]
Before = Callable[[Args, Dict[str, Any]], Any]
After = Callable[[Any, Any], None]

RAISED = object()


class Hooks:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.is_compiling: Callable[[], bool] = bool  # Set before anything is wrapped.
        self.failed: Set[str] = set()

    def fail(self, label: str, error: Exception) -> None:
        """Switch a hook off. Call this while handling the error."""
        if came_from_signal_handler(error):
            raise error
        if label not in self.failed:
            self.failed.add(label)
            self._watch.journal.note_failure(label, error)

    def attempt(self, label: str, action: Callable[..., Any], *args: Any) -> Any:
        if label in self.failed:
            return None
        try:
            return action(*args)
        except Exception as error:
            return self.fail(label, error)

    def wrap(
        self, label: str, original: Callable[..., Any], before: Before, after: Optional[After]
    ) -> Callable[..., Any]:
        """`after` gets what `before` returned and the result; None from `before` skips it."""
        is_compiling, watch, failed = self.is_compiling, self._watch, self.failed

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # A compiler that traces this function must find nothing in it but the call.
            if is_compiling():
                return original(*args, **kwargs)
            token, result = None, RAISED
            try:
                if watch.active and label not in failed:
                    try:
                        token = before(args, kwargs)
                    except Exception as error:
                        self.fail(label, error)
                result = original(*args, **kwargs)
                return result
            except BaseException as error:
                hide_frames(error)
                raise
            finally:
                if token is not None and after is not None:
                    try:
                        after(token, result)
                    except Exception as error:
                        self.fail(label, error)

        return watched

    def patch(
        self,
        label: str,
        owner: Any,
        name: str,
        before: Before,
        after: Optional[After] = None,
        fast: Callable[[Any, Any], Any] = lambda bare, hooked: hooked,
    ) -> None:
        """`fast` may put a fast path in front of the hooks."""
        try:
            bare = getattr(owner, name)
            wrapper = fast(bare, self.wrap(label, bare, before, after))
            patches.replace(owner, name, signed_as(bare, wrapper))
        except AttributeError as error:
            self.fail(label, error)

    def time(
        self, cause: str, owner: Any, name: str, applies: Callable[[], bool] = lambda: True
    ) -> None:
        """Charge every call on the training thread to a cause."""
        watch = self._watch

        def before(_args: Args, _kwargs: Dict[str, Any]) -> Any:
            if not applies():
                return None
            if cause != "allocator":
                watch.announce_pause()
            return watch.enter() if watch.is_training_thread() else None

        self.patch(cause, owner, name, before, lambda entered, _: watch.leave(cause, entered))


def signed_as(original: Any, wrapper: Any) -> Any:
    """Some libraries read signatures with getfullargspec, which does not look through a wrapper."""
    if inspect.isfunction(original):
        wrapper.__signature__ = inspect.signature(original)
    return wrapper


def came_from_signal_handler(error: Exception) -> bool:
    """Handlers run between any two lines, ours too, and what they raise belongs to the job."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
