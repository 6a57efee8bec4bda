"""Wraps a framework's functions so that an error of ours never reaches the job."""

import functools
import inspect
import signal
import traceback
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

from .journal import Journal
from .patches import Patches, lasting
from .transparent import hide_frames

Args = Tuple[Any, ...]
Before = Callable[[Args, Dict[str, Any]], Any]
After = Callable[[Any, Any], None]
RAISED = object()


class Hooks:
    def __init__(self, journal: Journal) -> None:
        self.is_active = True  # Not so in a loader's worker, or once the job has ended.
        self.adds_detail = True  # The loop sets this for each step. No adapter reads it.
        self.is_compiling: Callable[[], bool] = bool  # Set before anything is wrapped.
        self.failed: Set[str] = set()
        self._journal = journal
        self._of_detail: List[Tuple[Any, str, Any, Callable[[], bool]]] = []
        self._left_out = Patches()

    def fail(self, label: str, error: Exception) -> None:
        """Switch off the hooks with this label. Call this while handling the error."""
        if came_from_signal_handler(error):
            raise error
        if label not in self.failed:
            self.failed.add(label)
            self._journal.note_failure(label, error)

    def attempt(self, label: str, action: Callable[..., Any], *args: Any) -> Any:
        """Return the action's result, or None if it or an earlier one with this label raised."""
        if label in self.failed:
            return None
        try:
            return action(*args)
        except Exception as error:
            return self.fail(label, error)

    def attempt_in_detail(self, label: str, action: Callable[..., Any], *args: Any) -> Any:
        """Attempt work that is too slow for every step, such as counting a batch's tokens."""
        return self.attempt(label, action, *args) if self.adds_detail else None

    def wrap(
        self, label: str, original: Callable[..., Any], before: Before, after: Optional[After]
    ) -> Callable[..., Any]:
        """Return `original` with hooks. `after` gets what `before` returned, and the result.

        If `before` returns None, `after` is not called.
        """
        is_compiling, failed = self.is_compiling, self.failed

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # A compiler that traces this function must find nothing in it but the call.
            if is_compiling():
                return original(*args, **kwargs)
            token, result = None, RAISED
            try:
                if self.is_active and label not in failed:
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
        patches: Patches = lasting,
    ) -> None:
        """Put hooks around a function of a module or a class."""
        try:
            bare = getattr(owner, name)
            patches.replace(owner, name, signed_as(bare, self.wrap(label, bare, before, after)))
        except AttributeError as error:
            self.fail(label, error)

    def patch_in_detail(
        self,
        label: str,
        owner: Any,
        name: str,
        before: Before,
        after: Optional[After],
        unless: Callable[[], bool] = bool,
    ) -> None:
        """Patch in hooks that come out between detailed steps, unless `unless()` is true then."""
        self.patch(label, owner, name, before, after)
        self._of_detail.append((owner, name, getattr(owner, name), unless))
        lasting.on_undo(self._left_out.undo)

    def set_detail(self, is_on: bool) -> None:
        self.adds_detail = is_on
        self._left_out.undo()
        for owner, name, hooked, unless in () if is_on else reversed(self._of_detail):
            if getattr(owner, name) is hooked and not unless():
                self._left_out.replace(owner, name, hooked.__wrapped__)


def signed_as(original: Any, wrapper: Any) -> Any:
    """Give the wrapper the original's signature, for libraries that use getfullargspec."""
    if inspect.isfunction(original):
        wrapper.__signature__ = inspect.signature(original)
    return wrapper


def came_from_signal_handler(error: Exception) -> bool:
    """Whether one of the job's signal handlers raised the error. They run between our lines too."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
