"""The adapter for TensorFlow 1 and 2."""

import os
import re
import sys
from typing import Any, Tuple

from ...fixes.tensorflow import FIXES
from ...plan import SEED
from .. import keras
from ..graph_runtime import graph_loop
from .functions import Functions
from .pipelines import Pipelines
from .runtime import TensorFlow
from .sessions import Sessions

SIBLINGS = ("tensorflow_core", "tensorflow_estimator", "tensorboard_plugin_profile")
SAVERS = (
    ("tensorflow.python.checkpoint.checkpoint", "TrackableSaver"),
    ("tensorflow.python.training.tracking.util", "TrackableSaver"),
    ("tensorflow.python.training.saver", "Saver"),
)


def version(tf: Any) -> Tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", tf.__version__)[:2]))


def install(_module: Any, probe: Any) -> None:
    tf, loop = sys.modules["tensorflow"], graph_loop(probe)  # Version 1.15 replaces its module.
    hooks = loop.hooks
    packages = os.path.dirname(os.path.dirname(tf.__file__ or ""))
    for name in ("tensorflow", *SIBLINGS):
        loop.watch.add_framework(os.path.join(packages, name))
    pipelines = Pipelines(tf, loop)
    runtime = loop.calls.runtimes["tensorflow"] = TensorFlow(tf, loop, pipelines)
    hooks.attempt("session", Sessions(tf, loop).install)
    if version(tf) >= (1, 14):
        hooks.attempt("tf.data", pipelines.install)
        hooks.attempt("tf.function", Functions(tf, loop, runtime).install)
        hooks.attempt("window", runtime.yield_profiler)
    for module, name in SAVERS:
        if hasattr(sys.modules.get(module), name):
            hooks.time("checkpoint", getattr(sys.modules[module], name), "save")
    for action in loop.calls.on_tensorflow:
        hooks.attempt("optimizer", action)
    loop.fixes.offer(FIXES)
    if loop.trial is not None:
        sys.modules["tensorflow.python.framework.random_seed"].set_random_seed(SEED)
    if (1, 13) <= version(tf) < (2, 6):  # Keras was part of it.
        keras.watch("tensorflow.python.keras", loop)
