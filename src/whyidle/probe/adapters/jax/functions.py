"""Stands in for the functions that jit and pmap return, and follows those that grad returns."""

import functools
import weakref
from typing import Any, Dict

from ...core.hooks import Args, Hooks
from ...core.patches import lasting
from ...core.readings import Readings
from ...core.transparent import PicklesAsOriginal, wraps
from ..graph_runtime import DIFFERENTIATES, UPDATES, Calls, Function, Repeats
from .runtime import Jax


class Watched(PicklesAsOriginal):
    """Stands in for a compiled function, and has all of its attributes."""

    lower: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whyidle_original, name)


class Scan(Repeats):
    def __init__(self, length: int, updates: bool) -> None:
        self.length = length
        self._updates = updates  # If not, it only gathers gradients.

    def steps(self) -> int:
        return self.length if self._updates else 1


class Functions:
    def __init__(
        self, jax: Any, hooks: Hooks, calls: Calls, readings: Readings, runtime: Jax
    ) -> None:
        self._jax = jax
        self._hooks, self._calls, self._readings = hooks, calls, readings
        self._runtime = runtime
        # JAX does not trace a function again when it is wrapped anew.
        self._known: Any = weakref.WeakKeyDictionary()
        self._ahead_of_time: Dict[int, Function] = {}
        self._last_lowered = Function("")

    def install(self) -> None:
        jax, hooks = self._jax, self._hooks
        lasting.replace(jax, "jit", self._compiling(jax.jit, ""))
        lasting.replace(jax, "pmap", self._compiling(jax.pmap, "pmap:"))
        lasting.replace(jax.lax, "scan", self._scanning(jax.lax.scan))
        for name in ("grad", "value_and_grad"):
            lasting.replace(jax, name, self._differentiating(getattr(jax, name)))
        hooks.patch("grad", jax, "vjp", lambda args, kwargs: self._calls.mark(DIFFERENTIATES))
        hooks.patch("jit", jax.stages.Lowered, "compile", lambda args, kwargs: True, self._compiled)
        hooks.patch(
            "jit", jax.stages.Compiled, "__call__", self._before_compiled, self._calls.after
        )

    def _compiling(self, transform: Any, prefix: str) -> Any:
        @wraps(transform)
        def compile_watched(*args: Any, **kwargs: Any) -> Any:
            if not args and not kwargs.keys() & {"fun", "f"}:
                transform(**kwargs)  # Raises, where it cannot be used as a decorator.
                return functools.partial(compile_watched, **kwargs)
            compiled = transform(*args, **kwargs)
            if not self._hooks.is_active:
                return compiled
            return self._hooks.attempt("jit", self._watched, compiled, prefix) or compiled

        return compile_watched

    def _scanning(self, original: Any) -> Any:
        calls, leaves = self._calls, self._runtime.leaves

        @wraps(original)
        def scan(*args: Any, **kwargs: Any) -> Any:
            if not calls.inside:
                return original(*args, **kwargs)
            result, marks = calls.marks_of(lambda: original(*args, **kwargs))
            if marks & DIFFERENTIATES:
                given = dict(zip(("f", "init", "xs", "length"), args), **kwargs)
                length = given.get("length") or len(next(iter(leaves(given.get("xs"))), ()))
                calls.repeats = Scan(int(length), bool(marks & UPDATES))
            return result

        return scan

    def _function_of(self, original: Any, prefix: str) -> Function:
        function = Function(prefix + getattr(original, "__name__", type(original).__name__))
        try:
            return self._known.setdefault(original, function)  # type: ignore[no-any-return]
        except TypeError:
            return function

    def _watched(self, compiled: Any, prefix: str) -> Any:
        hooks, calls, runtime = self._hooks, self._calls, self._runtime
        function = self._function_of(getattr(compiled, "__wrapped__", compiled), prefix)

        def before_lowering(_args: Args, _kwargs: Dict[str, Any]) -> Any:
            self._last_lowered = function
            return calls.before(runtime, function, ())

        def before(args: Args, kwargs: Dict[str, Any]) -> Any:
            return calls.before(runtime, function, (*args, kwargs) if kwargs else args)

        watched = Watched(hooks.wrap("jit", compiled, before, calls.after), compiled)
        watched.__wrapped__ = getattr(compiled, "__wrapped__", compiled)
        watched.lower = hooks.wrap("jit", compiled.lower, before_lowering, calls.after_tracing)
        return watched

    def _compiled(self, _token: Any, compiled: Any) -> None:
        self._ahead_of_time[id(compiled)] = self._last_lowered

    def _before_compiled(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        function = self._ahead_of_time.get(id(args[0]))
        return function and self._calls.before(self._runtime, function, args[1:])

    def _differentiating(self, transform: Any) -> Any:
        hooks, calls, runtime = self._hooks, self._calls, self._runtime
        function = Function("grad")
        function.marks = DIFFERENTIATES

        def before(args: Args, _kwargs: Dict[str, Any]) -> Any:
            if calls.inside or runtime.is_traced(args):
                return calls.mark(DIFFERENTIATES)
            self._readings.facts["compiles_step"] = False
            return calls.before(runtime, function, args)

        @wraps(transform)
        def differentiate(*args: Any, **kwargs: Any) -> Any:
            gradient = transform(*args, **kwargs)
            return PicklesAsOriginal(hooks.wrap("grad", gradient, before, calls.after), gradient)

        return differentiate
