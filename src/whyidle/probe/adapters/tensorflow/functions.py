"""Follows tf.function, gradient tapes and optimizers."""

import sys
from typing import Any, Dict

from ...core.hooks import RAISED, Args
from ...core.readings import Readings
from ...core.steps import WARM_UP_STEPS
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ...core.weak import WeakMap
from ..graph_runtime import DIFFERENTIATES, Calls, Function, loss_among
from .runtime import TensorFlow

EAGER = "tensorflow.python.eager."
OPTIMIZERS = (
    ("tensorflow.python.training.optimizer", "Optimizer"),
    ("tensorflow.python.keras.optimizer_v2.optimizer_v2", "OptimizerV2"),
)


class Functions:
    def __init__(
        self, watch: Watch, readings: Readings, log: TrainingLog, calls: Calls, runtime: TensorFlow
    ) -> None:
        self._watch, self._readings, self._log = watch, readings, log
        self._calls, self._runtime = calls, runtime
        self._known = WeakMap()

    def install(self) -> None:
        hooks, calls = self._watch.hooks, self._calls
        compiled = sys.modules[EAGER + "def_function"].Function
        hooks.patch("tf.function", compiled, "__call__", self._before, calls.after)
        hooks.patch(
            "tf.function", compiled, "get_concrete_function", self._before, calls.after_tracing
        )
        tracing = sys.modules["tensorflow.python.framework.func_graph"]
        hooks.patch("compile", tracing, "func_graph_from_py_func", self._before_tracing)
        tape = sys.modules[EAGER + "backprop"].GradientTape
        hooks.patch("gradient", tape, "gradient", self._before_gradient, self._after_gradient)
        for module, name in OPTIMIZERS:
            if module in sys.modules:
                self._runtime.watch_optimizer(getattr(sys.modules[module], name), "apply_gradients")

    def _before(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        calls = self._calls
        if not calls.inside and not self._runtime.runs_eagerly():
            return None  # It is being built into a session's graph.
        function = self._known.get(args[0])
        if function is None:
            function = self._known[args[0]] = Function(args[0]._name)
        return calls.before(self._runtime, function, (*args[1:], kwargs) if kwargs else args[1:])

    def _before_tracing(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self._calls.traced = True

    def _before_gradient(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        calls = self._calls
        calls.mark(DIFFERENTIATES)
        if calls.inside or calls.announced is not None or self._watch.spans.depth:
            return None
        if not self._runtime.runs_eagerly():
            return None
        self._readings.facts["compiles_step"] = False
        self._watch.hooks.attempt_in_detail("batch", self._count_pass)
        if self._log.is_kept:
            self._log.keep_loss(loss_among(args[1] if len(args) > 1 else kwargs.get("target")))
        return True

    def _count_pass(self) -> None:
        steps, pipelines = self._watch.steps, self._runtime.pipelines
        batch, pipelines.last_batch = pipelines.last_batch, None
        steps.backward_passes += 1
        steps.fetched.add(self._runtime.count_batch(batch))
        if steps.calls < WARM_UP_STEPS:
            self._watch.note_training_call(takes_batch=False)

    def _after_gradient(self, _token: Any, result: Any) -> None:
        if result is not RAISED:
            self._calls.end_update(self._runtime, "gradient", DIFFERENTIATES)
