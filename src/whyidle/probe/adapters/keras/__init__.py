"""The adapter for Keras 3, on any back end, and for tf.keras 2.x."""

import importlib
import os
import sys
from typing import Any

from ...fixes.keras import Changes
from ..graph_runtime import graph_loop
from .fitting import Fitting
from .layers import Layers
from .names import defining_class

OPTIMIZERS = (
    ("src.optimizers.base_optimizer", "BaseOptimizer", "apply"),
    ("src.optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("src.optimizers.legacy.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("optimizers.optimizer_experimental.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("optimizers.optimizer_v2.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("optimizer_v2.optimizer_v2", "OptimizerV2", "apply_gradients"),
)


def install(keras: Any, probe: Any) -> None:
    on_torch = keras.__name__ == "keras" and keras.backend.backend() == "torch"
    watch(keras.__name__, probe.loop("torch") if on_torch else graph_loop(probe), on_torch)


def watch(package: str, loop: Any, on_torch: bool = False) -> None:
    def part(name: str) -> Any:
        return importlib.import_module("%s.%s" % (package, name))

    hooks, model = loop.hooks, part("models").Model
    loop.watch.add_framework(os.path.dirname(importlib.import_module(package).__file__ or ""))
    layers = Layers(loop)
    hooks.attempt("layers", layers.install, part("layers"))
    changes = Changes(loop, package)
    fitting = Fitting(loop, part("backend").backend(), layers, changes, on_torch)
    hooks.attempt("Keras", fitting.install, model, part("callbacks").CallbackList)
    # In a job that trains nothing, each batch of these is a step.
    is_pause = {"checkpoint": lambda: True, "evaluation": lambda: not loop.inference.is_possible}
    for cause, methods in (("checkpoint", "save save_weights"), ("evaluation", "evaluate predict")):
        for method in methods.split():
            hooks.time(cause, defining_class(model, method), method, is_pause[cause])
    if not on_torch:
        hooks.attempt("optimizer", _watch_optimizers, package, loop)


def _watch_optimizers(package: str, loop: Any) -> None:
    """For loops of the job's own. TensorFlow may not have finished importing yet."""

    def with_tensorflow() -> None:
        runtime = loop.calls.runtimes["tensorflow"]
        for module, name, method in OPTIMIZERS:
            kind = getattr(sys.modules.get("%s.%s" % (package, module)), name, None)
            if kind is not None and not package.startswith("tensorflow."):
                runtime.watch_optimizer(kind, method)

    if "tensorflow" in loop.calls.runtimes:
        with_tensorflow()
    else:
        loop.calls.on_tensorflow.append(with_tensorflow)
