"""Follows how far the device lags behind the host, without ever making the host wait."""

import threading
import time
from typing import Any, Callable, Optional

from ...core.clock import now_ns

# A job's time is then wrong by at most one part in this many.
POLLS_PER_AGE = 200
POLL_RANGE_S = (0.001, 0.25)


class Backlog:
    def __init__(self, on_busy: Callable[[int], None]) -> None:
        self.latest: Any = None  # One array among the last call's results.
        self._on_busy = on_busy
        self._closed = threading.Event()
        self._thread: Optional[threading.Thread] = None

    def note(self, array: Any) -> None:
        self.latest = array
        if self._thread is None:
            self._thread = threading.Thread(target=self._poll, name="whyidle", daemon=True)
            self._thread.start()

    def is_busy(self) -> bool:
        latest = self.latest
        try:
            return latest is not None and not latest.is_deleted() and not latest.is_ready()
        except (RuntimeError, AttributeError):
            return False  # The job will meet that error itself.

    def drain(self) -> None:
        if self.is_busy():
            self.latest.block_until_ready()
            self._on_busy(now_ns())

    def close(self) -> None:
        self._closed.set()
        self.latest = None
        if self._thread is not None:
            self._thread.join()

    def _poll(self) -> None:
        born_s = time.monotonic()
        while threading.main_thread().is_alive() and not self._closed.is_set():
            wait_s = (time.monotonic() - born_s) / POLLS_PER_AGE
            self._closed.wait(min(max(wait_s, POLL_RANGE_S[0]), POLL_RANGE_S[1]))
            if self.is_busy():
                self._on_busy(now_ns())
