"""Times garbage collections, and knows the line of those that the job forces."""

import functools
import gc
import itertools
import operator
from collections import deque
from typing import Any, Callable, Deque

from .clock import now_ns
from .patches import Interceptor, lasting
from .stacks import NO_STACK
from .transparent import wraps

LONG_COLLECTION_NS = 1000000
MOST_STAMPS = 8192


class CollectionTimer:
    """Times every thread's collections, since each holds the GIL and so stops training."""

    def __init__(self, on_long: Callable[[int, int, int], None]) -> None:
        self._on_long = on_long  # Gets its start, its end and its stack.
        self.unread: Deque[int] = deque(maxlen=MOST_STAMPS)  # Times, with a start negative.
        self.read_ns = self._start_ns = 0  # The total, while nothing is unread.
        self.forced = Interceptor()  # Of the job's own calls of gc.collect.
        self._forced_at = NO_STACK

    def install(self, here: Callable[[], int]) -> None:
        lasting.append(gc.callbacks, self._callback())
        original = gc.collect

        @wraps(original)
        def collect(*args: Any, **kwargs: Any) -> Any:
            self.total_ns()
            self._forced_at = here()
            try:
                return original(*args, **kwargs)
            finally:
                self.total_ns()
                self._forced_at = NO_STACK

        lasting.replace_everywhere(original, self.forced.wrap(collect))

    def _callback(self) -> Any:
        """Return a callback for the collector that stamps the time, made of built-ins alone.

        In Python code, the handler of a signal that came during the collection would run,
        and the collector discards what a callback raises: Ctrl-C, say.
        """
        signed_ns = map(operator.xor, iter(now_ns, None), itertools.cycle((-1, 0)))
        # Multiplying large integers runs signal handlers too, as does converting to a string.
        empty_strings = map({None: ""}.get, map(self.unread.append, signed_ns))
        stamp = property(functools.partial(next, empty_strings))
        # Formatting reads the property, and ignores the callback's own arguments.
        return functools.partial("{0.stamp}".format, type("Clock", (), {"stamp": stamp})())

    def total_ns(self) -> int:
        while self.unread:
            try:
                stamp_ns = self.unread.popleft()
            except IndexError:  # Another thread has taken it.
                break
            start_ns, self._start_ns = self._start_ns, max(-stamp_ns, 0)
            if start_ns and stamp_ns > 0:
                self.read_ns += stamp_ns - start_ns
                if stamp_ns - start_ns > LONG_COLLECTION_NS:
                    self._on_long(start_ns, stamp_ns, self._forced_at)
        return self.read_ns
