"""The adapter for JAX."""

import os
from typing import TYPE_CHECKING, Any, Dict

from ...core.hooks import Args
from ...core.imports import after_import
from ...core.patches import lasting
from ..graph_runtime import UPDATES, graph_loop
from .functions import Functions
from .runtime import Jax

if TYPE_CHECKING:
    from ...probe import Probe

COMPILE_EVENTS = "/jax/core/compile/"


def install(jax: Any, probe: "Probe") -> None:
    loop, calls = graph_loop(probe)
    watch, hooks = loop.watch, loop.watch.hooks
    runtime = calls.runtimes["jax"] = Jax(jax, watch, loop.readings, loop.log)
    for name in ("jax", "jaxlib", "flax", "optax", "equinox", "haiku"):
        watch.process.add_framework(
            os.path.join(os.path.dirname(os.path.dirname(jax.__file__)), name)
        )
    hooks.attempt("jit", Functions(jax, hooks, calls, loop.readings, runtime).install)
    for owner in (jax.profiler, jax._src.profiler):
        hooks.patch("window", owner, "start_trace", loop.window.yield_to_job)

    def on_event(event: str, seconds: float, **_: Any) -> None:
        if not event.startswith(COMPILE_EVENTS):
            return
        if calls.inside:
            calls.traced = True
        elif "trace" not in event and watch.steps.count and watch.spans.is_outermost():
            hooks.attempt("compile", watch.spans.claim_past, "compile", int(seconds * 1e9))

    def before_update(_args: Args, _kwargs: Dict[str, Any]) -> Any:
        calls.mark(UPDATES)
        return None if calls.inside or calls.announced is not None else True

    def after_update(_token: Any, weights: Any) -> None:
        if not runtime.is_traced(weights):
            runtime.note_result(weights)
            runtime.note_state(weights)
            calls.end_update(runtime, "apply_updates", UPDATES)

    def watch_updates(module: Any) -> None:
        hooks.patch("optimizer", module, "apply_updates", before_update, after_update)

    hooks.attempt("compile", lambda: jax.monitoring.register_event_duration_secs_listener(on_event))
    lasting.on_undo(lambda: jax.monitoring.unregister_event_duration_listener(on_event))
    lasting.on_undo(runtime.close)
    for name in ("optax", "equinox"):
        after_import(name, watch_updates)
