"""The step counter: it turns the updates that an adapter reports into steps, and journals them."""

import os
from collections import deque
from typing import Any, Callable, Deque, Dict, Hashable, Optional

from . import records
from .clock import now_ns
from .garbage import CollectionTimer
from .journal import Journal

# How far the probe disturbed a step. The journal reader shares these numbers.
PLAIN, TRACED, PROFILED, RECOVERING, PARTIAL = range(5)
ABSENT = -1
WARM_UP_STEPS = 3
# How a step was told: by an optimizer, by changed weights, or as a call of an untrained model.
ANNOUNCED, INFERRED, MODEL_CALL = range(3)
MOST_FOLLOWERS = 4096


class Counts:
    """Samples, real tokens, and token positions with padding; zero where they are unknown."""

    __slots__ = ("positions", "samples", "tokens")

    def __init__(self, samples: int = 0, tokens: int = 0, positions: int = 0) -> None:
        self.samples = samples
        self.tokens = tokens
        self.positions = positions

    def add(self, other: "Counts") -> None:
        self.samples += other.samples
        self.tokens += other.tokens
        self.positions += other.positions


class Leader:
    """Chooses which of several optimizers, compiled functions or models marks the steps."""

    def __init__(self) -> None:
        self.key: Optional[Hashable] = None
        self._calls: Dict[Hashable, int] = {}  # Of the others, since the leader last ran.

    def leads(self, key: Hashable, patience: int = 1) -> bool:
        """Note a call, and return whether it is the leader's.

        Another becomes the leader once it has run more than `patience` times since the leader did.
        """
        if key != self.key and self.key is not None:
            if len(self._calls) > MOST_FOLLOWERS:
                self._calls.clear()
            calls = self._calls[key] = self._calls.get(key, 0) + 1
            if calls <= patience:
                return False
        self.key = key
        self._calls.clear()
        return True


class Steps:
    """An adapter adds to the step in progress, and ends each call of the training step."""

    def __init__(self, journal: Journal, collections: CollectionTimer) -> None:
        self.limit = int(os.environ.get("WHYIDLE_STEPS") or 0)
        # It gets the latest step, and how many steps that call made.
        self.on_due: Callable[[records.Step, int], None] = lambda step, steps: None
        self._journal = journal
        self._collections = collections
        self.reset()

    def reset(self) -> None:
        self.phase = PLAIN
        self.start_ns = now_ns()  # Of the step in progress.
        self.compiled = False  # Whether the call in progress has compiled anything.
        # Of the latest step that was counted: the samples in a batch, and its backward passes.
        self.batch_size, self.passes = 0.0, 1
        self._inferred = ANNOUNCED
        self.forget()

    def forget(self) -> None:
        """Start counting again, since all so far was start-up."""
        self.count = self.calls = 0  # One call may make several steps.
        self.all_input_ns = self.usual_call_ns = 0
        self.recent_ns: Deque[int] = deque(maxlen=5)
        self.input_ns, self._gc_before_ns = 0, self._collections.total_ns()
        self.schedule(0, 0, is_counted=True)

    def schedule(self, due_ns: int, due_call: int, is_counted: bool) -> None:
        """Set when `on_due` next runs, and whether samples are counted until then."""
        self._due_ns, self._due_call, self._is_counted = due_ns, due_call, is_counted
        self.fetched, self.forwarded = Counts(), Counts()  # By a loader, and to the model.
        self.backward_passes = 0

    def make_due(self) -> None:
        self._due_call = 0

    def typical_ns(self) -> int:
        recent = sorted(self.recent_ns)
        return recent[(len(recent) - 1) // 2] if recent else 0

    def end_call(self, end_ns: int, inferred: int, steps: int = 1, began_ns: int = 0) -> None:
        """End a call of the training step. One that made several steps must say when it began."""
        if self._inferred and not inferred:
            self.count = self.calls = self._due_call = 0  # What was inferred was part of this step.
        self._inferred = inferred
        self.calls += 1
        if not self.compiled and self.calls > 1:
            self.usual_call_ns = end_ns - self.start_ns - self.input_ns
        fields = self.end_step(end_ns) if steps == 1 else self._divide(steps, began_ns, end_ns)
        if end_ns >= self._due_ns or self.calls >= self._due_call or steps > 1:
            self.on_due(records.Step(*fields), steps)
        self.compiled = False

    def end_step(self, end_ns: int) -> Any:
        """Journal the step in progress, and return the fields of its record."""
        counts = (ABSENT,) * 4
        if self._is_counted:
            samples = self.fetched.samples or self.forwarded.samples
            text = self.fetched if self.fetched.positions else self.forwarded
            tokens = text.tokens if text.positions else ABSENT
            counts = samples or ABSENT, tokens, text.positions or ABSENT, self.backward_passes
            self.passes = max(self.backward_passes, 1)
            self.batch_size = samples / self.passes or self.batch_size
        gc, start_ns = self._collections, self.start_ns
        gc_ns = gc.total_ns() if gc.unread else gc.read_ns
        work = (self._is_counted, *counts, self.input_ns, gc_ns - self._gc_before_ns)
        fields = (self._inferred, start_ns, end_ns, self.phase, *work)
        self._journal.add_step(fields)
        if self.phase == PLAIN:
            self.recent_ns.append(end_ns - start_ns)
        self.count += 1
        self.all_input_ns += self.input_ns
        self.start_ns, self._gc_before_ns, self.input_ns, self.backward_passes = end_ns, gc_ns, 0, 0
        return fields

    def _divide(self, steps: int, began_ns: int, end_ns: int) -> Any:
        """Share a call's time and work evenly among its steps."""
        whole, phase = self.fetched if self.fetched.samples else self.forwarded, self.phase
        parts, took_ns = (whole.samples, whole.tokens, whole.positions), end_ns - began_ns
        # The first step also takes all that came before the call, and its wait for input.
        each_ns = 0 if self.compiled or not began_ns else max(took_ns - self.input_ns, 0) // steps
        for index in range(steps):
            self.forwarded = Counts()
            self.fetched = Counts(*((part + index) // steps for part in parts))
            fields = self.end_step(end_ns - (steps - 1 - index) * each_ns)
            self.phase = PARTIAL if self.compiled else phase
        self.phase = phase
        return fields

    def end_unannounced(self) -> None:
        """Count the update by hand that the job ended on, which no later backward pass showed."""
        self.phase, self._inferred = PARTIAL, INFERRED
        self.end_step(now_ns())

    def extend_last(self, until_ns: int) -> int:
        """Move the latest step's end to when the device finished it. Return that time."""
        if self.count and until_ns > self.start_ns:
            self._journal.write(records.Drained(until_ns))
            self.start_ns = until_ns
        return until_ns
