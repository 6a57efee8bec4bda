"""Follows tf.function, gradient tapes and optimizers."""

import functools
import sys
import weakref
from typing import Any, Dict

from ...core.hooks import RAISED, Args
from ...core.loop import Loop
from ..graph_runtime import DIFFERENTIATES, Function, loss_among
from .runtime import TensorFlow

EAGER = "tensorflow.python.eager."
OPTIMIZERS = (
    ("tensorflow.python.training.optimizer", "Optimizer"),
    ("tensorflow.python.keras.optimizer_v2.optimizer_v2", "OptimizerV2"),
)


class Functions:
    def __init__(self, tf: Any, loop: Loop, runtime: TensorFlow) -> None:
        self._tf = tf
        self._loop = loop
        self._runtime = runtime
        self._known: Any = weakref.WeakKeyDictionary()

    def install(self) -> None:
        hooks, calls = self._loop.hooks, self._loop.calls
        compiled = sys.modules[EAGER + "def_function"].Function
        fast = functools.partial(calls.around, "tf.function", self._runtime, None)
        hooks.patch("tf.function", compiled, "__call__", self._before, calls.after, fast)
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
        calls = self._loop.calls
        if not calls.inside and not self._runtime.runs_eagerly():
            return None  # It is being built into a session's graph.
        function = self._known.get(args[0])
        if function is None:
            function = self._known[args[0]] = Function(args[0]._name, weakref.ref(args[0]))
        return calls.before(self._runtime, function, (*args[1:], kwargs) if kwargs else args[1:])

    def _before_tracing(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self._loop.calls.traced = True

    def _before_gradient(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        loop = self._loop
        loop.calls.mark(DIFFERENTIATES)
        if loop.calls.inside or loop.calls.announced is not None or loop.watch.depth:
            return None
        if not self._runtime.runs_eagerly():
            return None
        loop.facts["compiles_step"] = False
        if loop.in_detail:
            loop.watch.backward_passes += 1
            batch, self._runtime.pipelines.last_batch = self._runtime.pipelines.last_batch, None
            loop.watch.fetched.add(self._runtime.count_batch(batch))
            if loop.training_calls < 3:
                loop.watch.note_training_call(takes_batch=False)
        if loop.trial is not None:
            loop.trial.log.keep_loss(loss_among(args[1] if len(args) > 1 else kwargs.get("target")))
        return True

    def _after_gradient(self, _token: Any, result: Any) -> None:
        if result is not RAISED:
            self._loop.calls.end_update(self._runtime, "gradient", DIFFERENTIATES)
