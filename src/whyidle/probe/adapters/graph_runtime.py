"""What TensorFlow and JAX share: a step is a call into a runtime with threads of its own.

What a compiled function did while it was traced tells which of its calls are steps.
"""

import functools
import sys
from _thread import get_ident
from collections.abc import Mapping
from typing import Any, Callable, Dict, List, Optional, Tuple, TypeVar

from ..core.clock import now_ns
from ..core.hooks import RAISED, Args
from ..core.loop import Loop
from ..core.runtime import Runtime
from ..core.transparent import hide_frames
from ..core.watch import WARM_UP_STEPS, Counts
from ..fixes.interpreter import Collections

T = TypeVar("T")
DIFFERENTIATES, UPDATES = 1, 2
MOST_NAMES = 4096
PIPELINE_WINDOW_NS = 1000000000


def graph_loop(probe: Any) -> Loop:
    loop: Loop = probe.loop("graph runtime")
    if loop.calls is None:
        loop.calls = Calls(loop)
        loop.fixes.offer({"gc": Collections})
        loop.watch.samples_helpers = True
        loop.watch.is_device_at_work = lambda: bool(loop.calls.inside) or loop.runtime.is_busy()
        loop.on_restart.append(lambda: setattr(loop.calls, "inside", 0))
    return loop


class GraphRuntime(Runtime):
    _loop: Any

    def shortest_window_ns(self) -> int:
        """A pipeline's stage is seen only if it begins and ends a batch inside the window."""
        return PIPELINE_WINDOW_NS if self._loop.settings.get("input_stages_at") else 0

    def count(self, function: "Function", args: Args, result: Any, steps: int) -> Counts:
        """The batches among a compiled function's arguments."""
        raise NotImplementedError

    def leaves(self, value: Any) -> List[Any]:
        raise NotImplementedError

    def note_result(self, result: Any) -> None:
        """The device may still be computing this."""


class Repeats:
    """Of a compiled function that may make several steps in a call."""

    is_single = False  # Once that is known for good.

    def steps(self) -> int:
        """Asked once after each call."""
        raise NotImplementedError


class Function:
    """What is known of one compiled function."""

    def __init__(self, name: str, compiled: Callable[[], Any] = bool) -> None:
        self.name = name
        self.compiled = compiled  # A weak reference to the framework's object.
        self.marks = 0
        self.size: Optional[int] = None  # The elements that it takes and gives.
        self.last_call = -2  # The training call after which it last ran.
        self.repeats: Optional[Repeats] = None
        self.notes: Any = None  # The runtime's own.


class Calls:
    def __init__(self, loop: Any) -> None:
        self.runtimes: Dict[str, Any] = {}
        self.on_tensorflow: List[Callable[[], None]] = []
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
        self._fast: Optional[Function] = None  # Each call of it is one step, and nothing else.

    def announce(self, by_trainer: bool) -> None:
        self._loop.inference.end()
        self.announced, self._fast = [] if by_trainer else None, None

    def mark(self, marks: int) -> None:
        """From any thread: a strategy traces each replica on one of its own."""
        self._marks |= marks

    def marks_of(self, trace: Callable[[], T]) -> Tuple[T, int]:
        outer, self._marks = self._marks, 0
        try:
            return trace(), self._marks
        finally:
            self._marks |= outer

    def around(
        self, label: str, runtime: GraphRuntime, own: Optional[Function], bare: Any, hooked: Any
    ) -> Any:
        """Wraps a compiled function, or without `own` the `__call__` of them all.

        The one that makes the steps has a fast path.
        """
        loop, watch, gc = self._loop, self._watch, self._watch.collections

        @functools.wraps(bare)
        def call(*args: Any, **kwargs: Any) -> Any:
            function, thread = self._fast, get_ident()
            try:
                if (
                    function is None
                    or not (function is own if own else function.compiled() is args[0])
                    or loop.in_detail
                    or self.inside
                    or watch.depth
                    or thread != watch.thread
                ):
                    return hooked(*args, **kwargs)
                start_ns, claimed_ns = now_ns(), watch.in_spans_ns + gc.read_ns
                self.inside, self._marks = thread, 0
                self.traced, result = False, RAISED
                try:
                    result = bare(*args, **kwargs)
                    return result
                finally:
                    is_usual = not (self.traced or result is RAISED or self.announced)
                    if is_usual and (self.announced is not None or loop.end_fast_step()):
                        self.inside = 0
                        runtime.note_result(result)
                        if self.announced is not None:
                            self.began_ns, self.announced = start_ns, [function]
                    else:
                        token = (runtime, function, args[not own :], start_ns, claimed_ns)
                        loop.hooks.attempt(label, self.after, token, result)
            except BaseException as error:
                hide_frames(error)
                raise

        return call

    def before(self, runtime: GraphRuntime, function: Function, args: Args) -> Any:
        thread, watch = get_ident(), self._watch
        if self.inside == thread:
            outer, self._marks = self._marks, 0
            return None, function, outer
        if watch.depth or (thread != watch.thread and (watch.steps or self.inside)):
            return None
        if self._loop.evaluation.open and function.marks:
            self._end_evaluation(runtime)
        self.inside, self._marks, self.traced = thread, 0, False
        return runtime, function, args, now_ns(), watch.claimed_ns

    def after(self, token: Any, result: Any) -> None:
        runtime, function = token[0], token[1]
        if self.inside != get_ident():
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
            self.claim_compile(runtime, token[3], token[4])
        if function.marks:
            loop.inference.end()
        elif loop.inference.is_possible and self.announced is None:
            self._infer(runtime, function, token[2], result)
            return
        else:
            if self._watch.steps and self.announced is None:
                self._beside_training(runtime, function, token, result)
            return
        runtime.note_result(result)
        repeats = function.repeats if self.announced is None else None
        steps = repeats.steps() if repeats else 1
        if repeats and repeats.is_single:
            function.repeats = None
        if steps > 1:
            loop.leave_fast_path()
        if loop.in_detail and self.counts_batches and function.marks & DIFFERENTIATES:
            counts = loop.hooks.attempt("batch", runtime.count, function, token[2], result, steps)
            self.note_batch(function.name, counts or Counts())
            if loop.trial is not None and self.announced is None:
                loop.hooks.attempt("loss", lambda: loop.trial.log.keep_loss(loss_among(result)))
        if self.announced is None:
            self.end_update(runtime, function.name, function.marks, steps, token[3])
            leads = (
                function.name == self._lead and bool(function.marks & UPDATES) == self._saw_updates
            )
            is_plain = leads and function.repeats is None
            self._fast = function if is_plain and not loop.in_detail else None
        else:
            self.began_ns = self.began_ns if self.announced else token[3]
            self.announced.append(function)
            self._fast = None if loop.in_detail else function

    def _infer(self, runtime: GraphRuntime, function: Function, args: Args, result: Any) -> None:
        """The function with the most to work on is taken to be the model."""
        loop = self._loop
        if function.size is None or self.traced:
            arrays = [*runtime.leaves(args), *runtime.leaves(result)]
            function.size = _elements(arrays)
        if function.size < 2 or not loop.inference.leads(id(function), function.size):
            return
        runtime.note_result(result)
        if loop.in_detail:
            outputs = [each for each in runtime.leaves(result) if len(getattr(each, "shape", ()))]
            self._watch.forwarded = Counts(int(outputs[0].shape[0]) if outputs else 0)
            if self._watch.steps < WARM_UP_STEPS:
                self._watch.note_training_call(takes_batch=True)
            if loop.trial is not None and loop.trial.log.is_kept:
                array = sys.modules["numpy"].array
                loop.trial.log.keep_outputs([], list(map(array, outputs[:2])), array)
        loop.runtime = runtime
        loop.inference.end_call()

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
            watch.note_training_call(takes_batch=True)

    def end_update(
        self, runtime: GraphRuntime, name: str, marks: int, steps: int = 1, began_ns: int = 0
    ) -> None:
        """Gradients stand for steps only in a job where no optimizer is seen."""
        self._loop.inference.end()
        updates = bool(marks & UPDATES)
        if updates and not self._saw_updates:
            self._saw_updates, self._lead = True, None
        if updates != self._saw_updates:
            return
        if self._loop.evaluation.open:
            self._end_evaluation(runtime)
        if name != self._lead:
            if self._lead is not None and not self._takes_the_lead(name):
                return
            self._lead = name
        self.end_call(runtime, steps, not updates, began_ns)

    def end_call(self, runtime: GraphRuntime, steps: int, inferred: bool, began_ns: int) -> None:
        loop = self._loop
        if steps > 1 or not loop.end_fast_step():
            self._fast, loop.runtime = None, runtime
            self._watch.adopt_thread()
            loop.end_call(now_ns(), inferred, steps, began_ns)

    def claim_compile(self, runtime: GraphRuntime, start_ns: int, claimed_ns: int) -> None:
        """All of a call that compiled is lost, but for what it takes when it does not."""
        loop, watch, end_ns = self._loop, self._watch, now_ns()
        loop.leave_fast_path()
        loop.compiled = True
        start_ns = max(start_ns, loop.extend_last_step(runtime.busy_until_ns))
        took_ns = end_ns - start_ns - (watch.claimed_ns - claimed_ns)
        lost_ns = max(took_ns - loop.usual_call_ns, took_ns // 2, 1)
        watch.claim("compile", start_ns, end_ns, lost_ns, watch.here())

    def _takes_the_lead(self, name: str) -> bool:
        """An update that comes twice while the leading one rests now marks the steps."""
        if len(self._others) > MOST_NAMES:
            self._others.clear()
        earlier, self._others[name] = self._others.get(name), self._loop.calls_so_far()
        return earlier == self._others[name]

    def _beside_training(
        self, runtime: GraphRuntime, function: Function, token: Any, result: Any
    ) -> None:
        """A function that takes arrays, and does not run at every step, is taken to evaluate."""
        loop, watch = self._loop, self._watch
        now = loop.calls_so_far()
        rested, function.last_call = now - function.last_call > 1, now
        if not loop.evaluation.open:
            arrays = (getattr(leaf, "shape", ()) for leaf in runtime.leaves(token[2]))
            if not rested or now <= 1 or not any(map(len, arrays)):
                return
            if runtime.is_busy():
                runtime.drain()  # Its own results would wait for that anyway.
            loop.leave_fast_path()
            start_ns = max(token[3], loop.extend_last_step(runtime.busy_until_ns))
            loop.evaluation.begin(start_ns, token[4], watch.here())
            self._fast = None
        runtime.note_result(result)
        loop.evaluation.extend(now_ns())

    def _end_evaluation(self, runtime: GraphRuntime) -> None:
        self._loop.evaluation.close(runtime.busy_until_ns)
        runtime.busy_until_ns = 0


def _elements(arrays: List[Any]) -> int:
    shapes = [getattr(each, "shape", ()) for each in arrays]
    return sum(
        functools.reduce(lambda total, n: total * (n or 1), each, 1) for each in shapes if each
    )


def loss_among(result: Any, depth: int = 0) -> Any:
    """A lone number near the top of what a step returns; by its name, if there are names."""
    if hasattr(result, "dtype"):
        return result if "float" in str(result.dtype) and not len(result.shape) else None
    if isinstance(result, Mapping):
        names = sorted(result, key=lambda key: len(str(key)))
        result = [result[key] for key in names if "loss" in str(key)]
    if depth > 1 or not isinstance(result, (tuple, list)):
        return None
    nearest = sorted(result, key=lambda each: not hasattr(each, "dtype"))
    found = (loss_among(each, depth + 1) for each in nearest)
    return next((each for each in found if each is not None), None)
