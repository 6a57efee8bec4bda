"""Tells, from what a compiled function did while it was traced, which of its calls are steps."""

import threading
from typing import Any, Callable, Dict, List, Optional, Tuple, TypeVar

from ..clock import now_ns
from ..hooks import RAISED
from ..watch import WARM_UP_STEPS, Counts
from .runtime import Args, Runtime

T = TypeVar("T")
DIFFERENTIATES, UPDATES = 1, 2
MOST_NAMES = 4096


class Repeats:
    """Of a compiled function that may make several steps in a call."""

    is_single = False  # Once that is known for good.

    def steps(self) -> int:
        """Asked once after each call."""
        raise NotImplementedError


class Function:
    """What is known of one compiled function."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.marks = 0
        self.last_call = -2  # The training call after which it last ran.
        self.repeats: Optional[Repeats] = None
        self.notes: Any = None  # The runtime's own.


class Calls:
    def __init__(self, loop: Any) -> None:
        self.inside = 0  # The thread that is in an outermost call.
        self.traced = False  # Whether that call has traced or compiled.
        # While Keras trains, it announces the steps, and this lists the calls since the last.
        self.announced: Optional[List[Function]] = None
        self.counts_batches = True
        self.began_ns = 0  # When the first of those began.
        self.repeats: Optional[Repeats] = None  # Set while that call is traced.
        self._batches: Dict[str, Counts] = {}
        self._loop = loop
        self._watch = loop.watch
        self._marks = 0
        self._saw_updates = False
        self._lead: Optional[str] = None
        self._others: Dict[str, int] = {}
        self._evaluation: Optional[Tuple[int, int, int]] = None
        self._evaluated_until = (0, 0)

    @property
    def evaluating(self) -> bool:
        return self._evaluation is not None

    def mark(self, marks: int) -> None:
        """From any thread: a strategy traces each replica on one of its own."""
        self._marks |= marks

    def marks_of(self, trace: Callable[[], T]) -> Tuple[T, int]:
        outer, self._marks = self._marks, 0
        try:
            return trace(), self._marks
        finally:
            self._marks |= outer

    def before(self, runtime: Runtime, function: Function, args: Args) -> Any:
        thread, watch = threading.get_ident(), self._watch
        if self.inside == thread:
            outer, self._marks = self._marks, 0
            return None, function, outer
        if watch.depth or (thread != watch.thread and (watch.steps or self.inside)):
            return None
        if self._evaluation is not None and function.marks:
            self._end_evaluation(runtime)
        self.inside, self._marks, self.traced = thread, 0, False
        return runtime, function, args, now_ns(), watch.claimed_ns

    def after(self, token: Any, result: Any) -> None:
        runtime, function = token[0], token[1]
        if self.inside != threading.get_ident():
            return  # A helper's call, which the training thread's has overtaken.
        function.marks |= self._marks
        if runtime is None:
            self._marks = token[2] | function.marks
            return
        self.inside = 0
        if self.repeats is not None:
            function.repeats, self.repeats = self.repeats, None
        if result is RAISED:
            return
        loop = self._loop
        if self.traced:
            loop.claim_compile(runtime, token[3], token[4], self._watch.here())
        if not function.marks:
            if self._watch.steps and self.announced is None:
                self._beside_training(runtime, function, token, result)
            return
        runtime.note_result(result)
        repeats = function.repeats if self.announced is None else None
        steps = repeats.steps() if repeats else 1
        if repeats and repeats.is_single:
            function.repeats = None
        if steps > 1:
            loop.land()
        if loop.counting and self.counts_batches and function.marks & DIFFERENTIATES:
            counts = loop.hooks.attempt("batch", runtime.count, function, token[2], result, steps)
            self.note_batch(function.name, counts or Counts())
            if loop.trial is not None and self.announced is None:
                loop.hooks.attempt("loss", loop.trial.keep_loss_among, result)
        if self.announced is None:
            self.end_update(runtime, function.name, function.marks, steps, token[3])
        else:
            self.began_ns = self.began_ns if self.announced else token[3]
            self.announced.append(function)

    def after_tracing(self, token: Any, _result: Any) -> None:
        """For a function that was traced ahead of its first call."""
        self.after(token, RAISED)

    def note_batch(self, name: str, counts: Counts) -> None:
        """One function's batches add up. Another in the same step most likely sees them again."""
        watch = self._watch
        if not watch.backward_passes:
            self._batches.clear()
        watch.backward_passes += 1
        self._batches.setdefault(name, Counts()).add(counts)
        watch.forwarded = max(self._batches.values(), key=lambda each: each.samples)
        if self._loop.training_calls < WARM_UP_STEPS and watch.backward_passes < 8:
            watch.journal.write("forward", watch.here())

    def end_update(
        self, runtime: Runtime, name: str, marks: int, steps: int = 1, began_ns: int = 0
    ) -> None:
        """Gradients stand for steps only in a job where no optimizer is seen."""
        updates = bool(marks & UPDATES)
        if updates and not self._saw_updates:
            self._saw_updates, self._lead = True, None
        if updates != self._saw_updates:
            return
        if self._evaluation is not None:
            self._end_evaluation(runtime)
        if name != self._lead:
            if self._lead is not None and not self._takes_the_lead(name):
                return
            self._lead = name
        self._loop.end_call(runtime, steps, not updates, began_ns)

    def _takes_the_lead(self, name: str) -> bool:
        """An update that comes twice while the leading one rests now marks the steps."""
        if len(self._others) > MOST_NAMES:
            self._others.clear()
        earlier, self._others[name] = self._others.get(name), self._loop.calls_so_far()
        return earlier == self._others[name]

    def _beside_training(
        self, runtime: Runtime, function: Function, token: Any, result: Any
    ) -> None:
        """A function that takes arrays, and does not run at every step, is taken to evaluate."""
        loop, watch = self._loop, self._watch
        now = loop.calls_so_far()
        rested, function.last_call = now - function.last_call > 1, now
        if self._evaluation is None:
            if (
                not rested
                or now <= 1
                or not any(len(getattr(leaf, "shape", ())) for leaf in runtime.leaves(token[2]))
            ):
                return
            start_ns = token[3]
            if runtime.is_busy():
                runtime.drain()  # Its own results would wait for that anyway.
            loop.land()
            start_ns = max(start_ns, loop.give_backlog_to_last_step(runtime))
            self._evaluation = (start_ns, token[4], watch.here())
        runtime.note_result(result)
        self._evaluated_until = (now_ns(), watch.claimed_ns)

    def _end_evaluation(self, runtime: Runtime) -> None:
        assert self._evaluation is not None
        (start_ns, claimed_before, stack), self._evaluation = self._evaluation, None
        end_ns = max(self._evaluated_until[0], runtime.busy_until_ns)
        own_ns = end_ns - start_ns - (self._evaluated_until[1] - claimed_before)
        runtime.busy_until_ns = 0
        if own_ns > 0:
            self._watch.claim("evaluation", start_ns, end_ns, own_ns, stack)
