"""Times stretches of the training thread, and charges each to one cause."""

from _thread import get_ident
from collections import Counter
from typing import Any, Callable, Tuple

from . import records
from .clock import now_ns
from .garbage import CollectionTimer
from .journal import Journal
from .stacks import Stacks

Entered = Tuple[int, int]  # When a span began, and how much time had been claimed by then.


class Spans:
    def __init__(self, journal: Journal, stacks: Stacks) -> None:
        self.collections = CollectionTimer(self._note_collection)
        self.announces_pauses = False
        self.on_new_thread: Callable[[], None] = lambda: None
        self._journal = journal
        self._stacks = stacks
        self.reset()

    def reset(self) -> None:
        self.thread = get_ident()  # That trains.
        self.depth = 0  # How many spans are open.
        self.activity = 0  # Counts the hooks that have run, so that a long step is no hang.
        self.spent: Any = Counter()  # For each cause, its `_ns` and its `_count`.
        self.in_spans_ns = 0
        self.records_collections = False

    def is_training_thread(self) -> bool:
        return get_ident() == self.thread

    def is_outermost(self) -> bool:
        """Whether the caller is on the training thread, and inside no span."""
        return not self.depth and get_ident() == self.thread

    def adopt_thread(self) -> None:
        """Take the calling thread for the one that trains, from here on."""
        if get_ident() != self.thread:
            self.on_new_thread()
            self.thread = get_ident()

    @property
    def claimed_ns(self) -> int:
        """Time already charged to some cause, which an enclosing span leaves out."""
        gc = self.collections
        return self.in_spans_ns + (gc.total_ns() if gc.unread else gc.read_ns)

    def enter(self) -> Entered:
        self.depth += 1
        self.activity += 1
        gc = self.collections  # With cold caches, calling `claimed_ns` would cost 4 µs.
        return now_ns(), self.in_spans_ns + (gc.total_ns() if gc.unread else gc.read_ns)

    def leave_unclaimed(self, entered: Entered) -> Tuple[int, int]:
        """Return the time now, and the time since `enter` that no nested span has claimed."""
        end_ns, gc = now_ns(), self.collections
        self.depth -= 1
        claimed_ns = self.in_spans_ns + (gc.total_ns() if gc.unread else gc.read_ns)
        return end_ns, end_ns - entered[0] - (claimed_ns - entered[1])

    def leave(self, cause: str, entered: Entered) -> None:
        end_ns, own_ns = self.leave_unclaimed(entered)
        self.claim(cause, entered[0], end_ns, own_ns, self._stacks.here())

    def claim(self, cause: str, start_ns: int, end_ns: int, own_ns: int, stack: int) -> None:
        self.in_spans_ns += own_ns
        self.record(cause, start_ns, end_ns, own_ns, stack)

    def record(self, cause: str, start_ns: int, end_ns: int, own_ns: int, stack: int) -> None:
        """Journal a span whose time is part of another cause's, or is counted elsewhere."""
        self.spent.update({cause + "_ns": own_ns, cause + "_count": 1})
        self._journal.write(records.Span(cause, start_ns, end_ns, own_ns, stack))

    def claim_past(self, cause: str, took_ns: int) -> None:
        end_ns = now_ns()
        self.claim(cause, end_ns - took_ns, end_ns, took_ns, self._stacks.here())

    def announce_pause(self) -> None:
        """Tell `tune` that an evaluation or a save has begun, so that silence is no hang."""
        if self.announces_pauses:
            self._journal.write(records.Paused(now_ns()))

    def _note_collection(self, start_ns: int, end_ns: int, stack: int) -> None:
        if self.records_collections:
            self.record("gc", start_ns, end_ns, end_ns - start_ns, stack)
