"""What TensorFlow and JAX share: a step is a call into a runtime with threads of its own.

What a compiled function did while it was traced tells which of its calls are steps.
"""

import functools
import sys
from _thread import get_ident
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Tuple, TypeVar

from ..core.clock import now_ns
from ..core.evaluation import Evaluation
from ..core.hooks import RAISED, Args
from ..core.inference import Inference
from ..core.loop import Loop
from ..core.readings import Readings
from ..core.runtime import Runtime
from ..core.steps import ANNOUNCED, INFERRED, WARM_UP_STEPS, Counts, Leader
from ..core.training_log import TrainingLog
from ..core.watch import Watch
from ..core.weak import WeakMap
from ..fixes.cache import Cache
from ..fixes.interpreter import Collections

if TYPE_CHECKING:
    from ..probe import Probe

T = TypeVar("T")
DIFFERENTIATES, UPDATES = 1, 2
PIPELINE_WINDOW_NS = 1000000000
_calls_of = WeakMap()


def graph_loop(probe: "Probe") -> Tuple[Loop, "Calls"]:
    """Return the loop that all graph runtimes of a process share, and what follows their calls."""
    loop = probe.loop("graph runtime")
    if _calls_of.get(loop) is None:
        watch = loop.watch
        calls = _calls_of[loop] = Calls(watch, loop.inference, loop.evaluation, loop.log)
        loop.fixes.offer({"cache": Cache, "gc": Collections}, None)
        loop.sampling.samples_helpers = True
        loop.sampling.is_device_at_work = lambda: bool(calls.inside) or watch.runtime.is_busy()
        loop.on_reset.append(lambda: setattr(calls, "inside", 0))
    return loop, _calls_of.get(loop)


class GraphRuntime(Runtime):
    def __init__(self, watch: Watch, readings: Readings, log: TrainingLog) -> None:
        self._watch, self._readings, self._log = watch, readings, log

    def shortest_window_ns(self) -> int:
        # A pipeline's stage is seen only if it begins and ends a batch inside the window.
        return PIPELINE_WINDOW_NS if self._readings.settings.get("input_stages_at") else 0

    def count(self, function: "Function", args: Args, result: Any, steps: int) -> Counts:
        """Count the batches among a compiled function's arguments."""
        raise NotImplementedError

    def leaves(self, value: Any) -> List[Any]:
        """Return the arrays in a nest of lists, tuples and dictionaries."""
        raise NotImplementedError

    def note_result(self, result: Any) -> None:
        """Note what a call returned, which the device may still be computing."""

    def note_state(self, state: Any) -> None:
        """Note what a training step returned, which may hold its weights."""


class Repeats:
    """Tells how many steps a compiled function makes in a call, where that may be several."""

    is_single = False  # Once that is known for good.

    def steps(self) -> int:
        """Return the steps of the latest call. This is asked once after each."""
        raise NotImplementedError


class Function:
    """What is known of one compiled function."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.marks = 0
        self.size: Optional[int] = None  # The elements that it takes and gives.
        self.last_call = -2  # The training call after which it last ran.
        self.repeats: Optional[Repeats] = None
        self.notes: Any = None  # The runtime's own.


class Calls:
    def __init__(
        self, watch: Watch, inference: Inference, evaluation: Evaluation, log: TrainingLog
    ) -> None:
        self.runtimes: Dict[str, GraphRuntime] = {}
        self.on_tensorflow: List[Callable[[], None]] = []
        self.inside = 0  # The thread that is in an outermost call.
        self.traced = False  # Whether that call has traced or compiled.
        # While Keras trains, it announces the steps, and this lists the calls since the last.
        self.announced: Optional[List[Function]] = None
        self.counts_batches = True
        self.began_ns = 0  # When the first of those began.
        self.repeats: Optional[Repeats] = None  # Set while that call is traced.
        self._watch, self._inference = watch, inference
        self._evaluation, self._log = evaluation, log
        self._batches: Dict[str, Counts] = {}
        self._marks = 0
        self._saw_updates = False
        self._leader = Leader()

    def announce(self, by_trainer: bool) -> None:
        """Say whether a trainer announces the steps from now on, in place of these calls."""
        self._inference.end()
        self.announced = [] if by_trainer else None

    def mark(self, marks: int) -> None:
        """Note what the function being traced does. A strategy traces on threads of its own."""
        self._marks |= marks

    def marks_of(self, trace: Callable[[], T]) -> Tuple[T, int]:
        outer, self._marks = self._marks, 0
        try:
            return trace(), self._marks
        finally:
            self._marks |= outer

    def before(self, runtime: GraphRuntime, function: Function, args: Args) -> Any:
        thread, spans = get_ident(), self._watch.spans
        if self.inside == thread:
            outer, self._marks = self._marks, 0
            return None, function, outer
        if spans.depth or (thread != spans.thread and (self._watch.steps.count or self.inside)):
            return None
        if self._evaluation.is_open and function.marks:
            self._end_evaluation(runtime)
        self.inside, self._marks, self.traced = thread, 0, False
        return runtime, function, args, now_ns(), spans.claimed_ns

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
        if self.traced:
            self.claim_compile(runtime, token[3], token[4])
        if function.marks:
            self._after_training(runtime, function, token[2], token[3], result)
        elif self.announced is not None:
            return
        elif self._inference.is_possible:
            self._infer(runtime, function, token[2], result)
        elif self._watch.steps.count:
            self._beside_training(runtime, function, token, result)

    def _after_training(
        self, runtime: GraphRuntime, function: Function, args: Args, start_ns: int, result: Any
    ) -> None:
        if self._inference.is_possible:
            self._inference.end()
        runtime.note_result(result)
        if self.announced is None:
            runtime.note_state(result)
        repeats = function.repeats if self.announced is None else None
        steps = repeats.steps() if repeats else 1
        if repeats and repeats.is_single:
            function.repeats = None
        if self.counts_batches and function.marks & DIFFERENTIATES:
            in_detail = self._watch.hooks.attempt_in_detail
            in_detail("batch", self._count, runtime, function, args, result, steps)
            if self._log.is_kept and self.announced is None:
                in_detail("loss", lambda: self._log.keep_loss(loss_among(result)))
        if self.announced is None:
            self.end_update(runtime, function.name, function.marks, steps, start_ns)
        else:
            self.began_ns = self.began_ns if self.announced else start_ns
            self.announced.append(function)

    def _count(
        self, runtime: GraphRuntime, function: Function, args: Args, result: Any, steps: int
    ) -> None:
        self.note_batch(function.name, runtime.count(function, args, result, steps))

    def _infer(self, runtime: GraphRuntime, function: Function, args: Args, result: Any) -> None:
        """Count a call as a step if its function has the most to work on, and so is the model."""
        if function.size is None or self.traced:
            function.size = _elements([*runtime.leaves(args), *runtime.leaves(result)])
        if function.size > 1 and self._inference.begin_call(id(function), function.size):
            runtime.note_result(result)
            self._watch.hooks.attempt_in_detail("batch", self._count_outputs, runtime, result)
            self._watch.runtime = runtime
            self._inference.end_call()

    def _count_outputs(self, runtime: GraphRuntime, result: Any) -> None:
        outputs = [each for each in runtime.leaves(result) if len(getattr(each, "shape", ()))]
        self._watch.steps.forwarded = Counts(int(outputs[0].shape[0]) if outputs else 0)
        if self._watch.steps.count < WARM_UP_STEPS:
            self._watch.note_training_call(takes_batch=True)
        self._log.prints.keep_output(outputs)
        if self._log.is_kept and not self._log.prints.is_kept:
            array = sys.modules["numpy"].array
            self._log.keep_outputs([], list(map(array, outputs[:2])), array)

    def after_tracing(self, token: Any, _result: Any) -> None:
        """End a call that only traced its function, ahead of running it."""
        self.after(token, RAISED)

    def note_batch(self, name: str, counts: Counts) -> None:
        """Add to a function's batches. Another function in the step most likely sees the same."""
        steps = self._watch.steps
        if not steps.backward_passes:
            self._batches.clear()
        steps.backward_passes += 1
        self._batches.setdefault(name, Counts()).add(counts)
        steps.forwarded = max(self._batches.values(), key=lambda each: each.samples)
        if steps.calls < WARM_UP_STEPS and steps.backward_passes < 8:
            self._watch.note_training_call(takes_batch=True)

    def end_update(
        self, runtime: GraphRuntime, name: str, marks: int, steps: int = 1, began_ns: int = 0
    ) -> None:
        """Report an update. A gradient stands for one only in a job where no optimizer is seen."""
        if self._inference.is_possible:
            self._inference.end()
        updates = bool(marks & UPDATES)
        if updates and not self._saw_updates:
            self._saw_updates, self._leader = True, Leader()
        if updates != self._saw_updates:
            return
        if self._evaluation.is_open:
            self._end_evaluation(runtime)
        if self._leader.leads(name):
            self.end_call(runtime, steps, ANNOUNCED if updates else INFERRED, began_ns)

    def end_call(self, runtime: GraphRuntime, steps: int, inferred: int, began_ns: int) -> None:
        watch = self._watch
        watch.runtime = runtime
        watch.spans.adopt_thread()
        watch.steps.end_call(now_ns(), inferred, steps, began_ns)

    def claim_compile(self, runtime: GraphRuntime, start_ns: int, claimed_ns: int) -> None:
        """Charge a call that compiled to compiling, but for what it takes when it does not."""
        watch, steps, end_ns = self._watch, self._watch.steps, now_ns()
        steps.compiled = True
        start_ns = max(start_ns, steps.extend_last(runtime.busy_until_ns))
        took_ns = end_ns - start_ns - (watch.spans.claimed_ns - claimed_ns)
        lost_ns = max(took_ns - steps.usual_call_ns, took_ns // 2, 1)
        watch.spans.claim("compile", start_ns, end_ns, lost_ns, watch.stacks.here())

    def _beside_training(
        self, runtime: GraphRuntime, function: Function, token: Any, result: Any
    ) -> None:
        """Take a function for an evaluation if it takes arrays, and does not run at every step."""
        evaluation, steps = self._evaluation, self._watch.steps
        rested, function.last_call = steps.calls - function.last_call > 1, steps.calls
        if not evaluation.is_open:
            if not rested or steps.calls <= 1:
                return
            if not any(len(getattr(leaf, "shape", ())) for leaf in runtime.leaves(token[2])):
                return
            if runtime.is_busy():
                runtime.drain()  # Its own results would wait for that anyway.
            start_ns = max(token[3], steps.extend_last(runtime.busy_until_ns))
            evaluation.begin(start_ns, token[4], self._watch.stacks.here())
        runtime.note_result(result)
        if self._log.prints.is_kept:
            self._watch.hooks.attempt("outputs", self._log.prints.keep_output, result)
        evaluation.extend(now_ns())

    def _end_evaluation(self, runtime: GraphRuntime) -> None:
        self._evaluation.close(runtime.busy_until_ns)
        runtime.busy_until_ns = 0


def _elements(arrays: List[Any]) -> int:
    shapes = [getattr(each, "shape", ()) for each in arrays]
    return sum(
        functools.reduce(lambda total, n: total * (n or 1), each, 1) for each in shapes if each
    )


def loss_among(result: Any, depth: int = 0) -> Any:
    """Return a lone number near the top of what a step returned, by its name if it has one."""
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
