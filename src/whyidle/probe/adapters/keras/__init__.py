"""The adapter for Keras 3, on any back end, and for tf.keras 2.x."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any, Optional

from ...core.loop import Loop
from ..graph_runtime import Calls, graph_loop
from .feeding import tensorflow_of
from .fit_steps import FitSteps
from .fitting import Fitting
from .layers import Layers
from .model_fix import KerasJob
from .names import defining_class
from .refitting import Refitting

if TYPE_CHECKING:
    from ...probe import Probe

OPTIMIZERS = (
    ("src.optimizers.base_optimizer", "BaseOptimizer", "apply"),
    ("src.optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("src.optimizers.legacy.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("optimizers.optimizer_experimental.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("optimizers.optimizer_v2.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("optimizer_v2.optimizer_v2", "OptimizerV2", "apply_gradients"),
)


def install(keras: Any, probe: "Probe") -> None:
    if keras.__name__ == "keras" and keras.backend.backend() == "torch":
        watch(keras.__name__, probe.loop("torch"), None)
    else:
        watch(keras.__name__, *graph_loop(probe))


def watch(package: str, loop: Loop, calls: Optional[Calls]) -> None:
    """Hook a Keras. There are no `calls` on PyTorch, whose own adapter finds the steps."""

    from ...fixes.keras import FIXES

    def part(name: str) -> Any:
        return importlib.import_module("%s.%s" % (package, name))

    watch, model, attempt = loop.watch, part("models").Model, loop.watch.hooks.attempt
    watch.process.add_framework(os.path.dirname(importlib.import_module(package).__file__ or ""))
    layers = Layers(watch, loop.readings)
    refitting = Refitting(watch, loop.log, loop.fixes, package)
    attempt("layers", layers.install, part("layers"))
    loop.fixes.offer(FIXES, KerasJob(package, refitting.can_refit, calls))
    steps = None
    if calls is not None:
        backend = part("backend").backend()
        steps = FitSteps(watch, loop.readings, loop.phases, loop.log, calls, backend)
        attempt("Keras", steps.install, model, part("callbacks").CallbackList)
        attempt("optimizer", _watch_optimizers, package, calls)
        if loop.trial is not None and loop.plan.is_sandboxed:
            loop.trial.use(refitting)
            steps.after_call = refitting.leave_fit_if_due
    fitting = Fitting(watch, loop.readings, loop.fixes, layers, refitting, steps)
    attempt("Keras", fitting.install, model)
    # In a job that trains nothing, each batch of these is a step.
    is_pause = {"checkpoint": lambda: True, "evaluation": lambda: not loop.inference.is_possible}
    for cause, methods in (("checkpoint", "save save_weights"), ("evaluation", "evaluate predict")):
        for method in methods.split():
            watch.time(cause, defining_class(model, method), method, is_pause[cause])


def _watch_optimizers(package: str, calls: Calls) -> None:
    """Hook Keras's optimizers, for the job's own loops, once TensorFlow has been imported."""

    def with_tensorflow() -> None:
        for module, name, method in OPTIMIZERS:
            kind = getattr(sys.modules.get("%s.%s" % (package, module)), name, None)
            if kind is not None and not package.startswith("tensorflow."):
                tensorflow_of(calls).watch_optimizer(kind, method)

    if "tensorflow" in calls.runtimes:
        with_tensorflow()
    else:
        calls.on_tensorflow.append(with_tensorflow)
