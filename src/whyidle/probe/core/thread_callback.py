"""Gets an action run on one particular thread, which may be blocked or about to end."""

import signal
import threading
from typing import Any, Callable

from .patches import Patches
from .transparent import wraps


class ThreadCallback:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._thread = 0
        self._at_end = AtThreadEnd(action)
        self._getsignal = signal.getsignal
        self._patches = Patches()

    def install(self) -> None:
        """Make the calling thread the one that is to run the action."""
        self._thread = threading.get_ident()
        if threading.current_thread() is not threading.main_thread():
            self._at_end.install()
        elif signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
            # A signal wakes even a thread in join(), and this one is harmless if it comes late.
            signal.signal(signal.SIGURG, self._handle)
            self._getsignal = signal.getsignal
            self._patches.on_undo(self._stop_listening)
            hiding = wraps(signal.getsignal)(self._handler_without_ours)
            self._patches.replace(signal, "getsignal", hiding)

    def _handle(self, _number: int, _frame: Any) -> None:
        self._action()

    def _handler_without_ours(self, signalnum: int) -> Any:
        handler = self._getsignal(signalnum)
        return signal.SIG_DFL if handler == self._handle else handler

    def _is_listening(self) -> bool:
        return bool(self._getsignal(signal.SIGURG) == self._handle)

    def request(self) -> None:
        if self._is_listening():
            signal.pthread_kill(self._thread, signal.SIGURG)

    def remove(self) -> None:
        self._patches.undo()

    def _stop_listening(self) -> None:
        if self._is_listening():
            signal.signal(signal.SIGURG, signal.SIG_DFL)


class AtThreadEnd:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._local = threading.local()

    def install(self) -> None:
        """Run the action when the calling thread ends."""
        if not hasattr(self._local, "last_act"):
            self._local.last_act = _OnDrop(self._action)


class _OnDrop:
    """Runs an action when the thread that made it drops its thread-local values."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:  # Not so after a fork, or as Python exits.
            self._action()
