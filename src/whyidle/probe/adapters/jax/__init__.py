"""The adapter for JAX."""

import os
from typing import Any, Dict

from ...core import patches
from ...core.hooks import Args
from ...core.imports import after_import
from ..graph_runtime import UPDATES, graph_loop
from .functions import Functions
from .runtime import Jax

COMPILE_EVENTS = "/jax/core/compile/"


def install(jax: Any, probe: Any) -> None:
    loop = graph_loop(probe)
    watch, hooks, calls = loop.watch, loop.hooks, loop.calls
    runtime = loop.calls.runtimes["jax"] = Jax(jax, loop)
    for name in ("jax", "jaxlib", "flax", "optax", "equinox", "haiku"):
        watch.add_framework(os.path.join(os.path.dirname(os.path.dirname(jax.__file__)), name))
    hooks.attempt("jit", Functions(jax, loop, runtime).install)
    for owner in (jax.profiler, jax._src.profiler):
        hooks.patch("window", owner, "start_trace", loop.window.yield_to_job)

    def on_event(event: str, seconds: float, **_: Any) -> None:
        if not event.startswith(COMPILE_EVENTS):
            return
        if calls.inside:
            calls.traced = True
        elif (
            "trace" not in event and watch.steps and watch.is_training_thread() and not watch.depth
        ):
            hooks.attempt("compile", watch.claim_past, "compile", int(seconds * 1e9))

    def before_update(_args: Args, _kwargs: Dict[str, Any]) -> Any:
        calls.mark(UPDATES)
        return None if calls.inside or calls.announced is not None else True

    def after_update(_token: Any, weights: Any) -> None:
        if not runtime.is_traced(weights):
            runtime.note_result(weights)
            calls.end_update(runtime, "apply_updates", UPDATES)

    def watch_updates(module: Any) -> None:
        hooks.patch("optimizer", module, "apply_updates", before_update, after_update)

    hooks.attempt("compile", lambda: jax.monitoring.register_event_duration_secs_listener(on_event))
    patches.on_undo(lambda: jax.monitoring.unregister_event_duration_listener(on_event))
    patches.on_undo(runtime.close)
    for name in ("optax", "equinox"):
        after_import(name, watch_updates)
