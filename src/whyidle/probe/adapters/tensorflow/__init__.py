"""The adapter for TensorFlow 1 and 2."""

import os
import re
import sys
from typing import TYPE_CHECKING, Any, Tuple

from ...fixes.tensorflow import FIXES
from ...plan import SEED
from .. import keras
from ..graph_runtime import graph_loop
from .functions import Functions
from .pipelines import Pipelines
from .runtime import TensorFlow
from .sessions import Sessions

if TYPE_CHECKING:
    from ...probe import Probe

SIBLINGS = ("tensorflow_core", "tensorflow_estimator", "tensorboard_plugin_profile")
SAVERS = (
    ("tensorflow.python.checkpoint.checkpoint", "TrackableSaver"),
    ("tensorflow.python.training.tracking.util", "TrackableSaver"),
    ("tensorflow.python.training.saver", "Saver"),
)


def version(tf: Any) -> Tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", tf.__version__)[:2]))


def install(_module: Any, probe: "Probe") -> None:
    tf = sys.modules["tensorflow"]  # Version 1.15 replaces its module.
    loop, calls = graph_loop(probe)
    watch, readings, log = loop.watch, loop.readings, loop.log
    packages, attempt = os.path.dirname(os.path.dirname(tf.__file__ or "")), watch.hooks.attempt
    for name in ("tensorflow", *SIBLINGS):
        watch.process.add_framework(os.path.join(packages, name))
    pipelines = Pipelines(tf, watch, calls, loop.evaluation, log)
    runtime = calls.runtimes["tensorflow"] = TensorFlow(tf, watch, readings, log, calls, pipelines)
    attempt("session", Sessions(tf, watch, readings, log, calls).install)
    if version(tf) >= (1, 14):
        attempt("tf.data", pipelines.install)
        attempt("tf.function", Functions(watch, readings, log, calls, runtime).install)
        attempt("window", runtime.yield_profiler, loop.window)
    for module, name in SAVERS:
        if hasattr(sys.modules.get(module), name):
            watch.time("checkpoint", getattr(sys.modules[module], name), "save")
    for action in calls.on_tensorflow:
        attempt("optimizer", action)
    loop.fixes.offer(FIXES, calls)
    if loop.plan.is_sandboxed:
        sys.modules["tensorflow.python.framework.random_seed"].set_random_seed(SEED)
    if (1, 13) <= version(tf) < (2, 6):  # Keras was part of it.
        keras.watch("tensorflow.python.keras", loop, calls)
