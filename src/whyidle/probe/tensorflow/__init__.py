"""The hooks for TensorFlow 1 and 2, put together."""

import os
import re
import sys
from typing import Any, Tuple

from ..graphs.loop import Loop
from ..plan import SEED
from .fixes import FIXES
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


def install(tf: Any, loop: Loop) -> None:
    hooks = loop.hooks
    packages = os.path.dirname(os.path.dirname(tf.__file__))
    for name in ("tensorflow", *SIBLINGS):
        loop.watch.add_framework(os.path.join(packages, name))
    pipelines = Pipelines(tf, loop)
    runtime = loop.runtimes["tensorflow"] = TensorFlow(tf, loop, pipelines)
    hooks.attempt("session", Sessions(tf, loop, pipelines).install)
    if version(tf) >= (1, 14):
        hooks.attempt("tf.data", pipelines.install)
        hooks.attempt("tf.function", Functions(tf, loop, runtime).install)
        hooks.attempt("window", runtime.yield_profiler)
    for module, name in SAVERS:
        if hasattr(sys.modules.get(module), name):
            hooks.time("checkpoint", getattr(sys.modules[module], name), "save")
    for action in loop.on_tensorflow:
        hooks.attempt("optimizer", action)
    if loop.fixes is not None:
        loop.fixes.offer(FIXES)
    if loop.trial is not None:
        sys.modules["tensorflow.python.framework.random_seed"].set_random_seed(SEED)
