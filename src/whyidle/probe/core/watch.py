"""The few parts that every hook records with."""

from typing import Any, Callable, Dict

from . import records
from .clock import now_ns
from .hooks import Args, Hooks
from .journal import Journal
from .process import Process
from .runtime import Runtime
from .spans import Spans
from .stacks import Stacks
from .steps import Steps


class Watch:
    def __init__(self, folder: str) -> None:
        self.journal = Journal(folder)
        self.stacks = Stacks(self.journal)
        self.hooks = Hooks(self.journal)
        self.process = Process(self.journal)
        self.spans = Spans(self.journal, self.stacks)
        self.steps = Steps(self.journal, self.spans.collections)
        self.runtime = Runtime()  # An adapter puts its own here.

    def reset(self) -> None:
        """Begin afresh, as a forked child must."""
        for part in (self.journal, self.stacks, self.spans, self.steps):
            part.reset()
        self.hooks.is_active = True
        self.hooks.set_detail(True)
        self.process.role = None
        self.runtime.reset()

    def time(
        self, cause: str, owner: Any, name: str, applies: Callable[[], bool] = lambda: True
    ) -> None:
        """Charge each call of a function, on the training thread, to a cause."""
        spans = self.spans

        def before(_args: Args, _kwargs: Dict[str, Any]) -> Any:
            if not applies():
                return None
            if cause != "allocator":
                spans.announce_pause()
            return spans.enter() if spans.is_training_thread() else None

        self.hooks.patch(cause, owner, name, before, lambda entered, _: spans.leave(cause, entered))

    def note_training_call(self, takes_batch: bool) -> None:
        """Journal the line that calls the model or, without `takes_batch`, the backward pass."""
        self.journal.write(records.TrainingCall(self.stacks.here(), takes_batch))

    def note_epoch(self) -> None:
        self.journal.write(records.Epoch(now_ns()))
        self.spans.spent["epoch_count"] += self.steps.count > 0

    def drain(self) -> None:
        """Wait for the device between two steps, and give the wait to the earlier one."""
        self.runtime.drain()
        self.steps.extend_last(now_ns())

    def separate_steps(self) -> None:
        """Keep the device's work on the steps so far out of those that follow."""
        if not self.runtime.has_device_clock:
            self.drain()
