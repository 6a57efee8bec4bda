"""Wraps `compile` and `fit`: it notes their settings, and lets the fixes change them."""

import weakref
from typing import Any, Dict, Optional

from ...core.fix import FixSet
from ...core.hooks import Args, signed_as
from ...core.patches import lasting
from ...core.readings import Readings
from ...core.stacks import NO_STACK
from ...core.transparent import wraps
from ...core.watch import Watch
from .fit_steps import FitSteps
from .layers import Layers
from .model_fix import switched_on
from .names import by_name, defining_class, steps_per_execution
from .refitting import Refit, Refitting


class Fitting:
    def __init__(
        self,
        watch: Watch,
        readings: Readings,
        fixes: FixSet,
        layers: Layers,
        refitting: Refitting,
        steps: Optional[FitSteps],
    ) -> None:
        self._watch, self._facts, self._fixes = watch, readings.facts, fixes
        self._layers, self._refitting, self._steps = layers, refitting, steps
        self._compiled_at: Any = weakref.WeakKeyDictionary()
        self._is_fitting = False

    def install(self, model: Any) -> None:
        owner = defining_class(model, "compile")
        self._watch.hooks.patch("Keras", owner, "compile", self._before_compile)
        for name in ("fit", "fit_generator"):
            if hasattr(model, name):
                owner = defining_class(model, name)
                original = getattr(owner, name)
                lasting.replace(owner, name, signed_as(original, self._around_fit(original)))

    def _before_compile(self, args: Args, _kwargs: Dict[str, Any]) -> None:
        self._compiled_at[args[0]] = self._watch.stacks.here()
        for fix in switched_on(self._fixes):
            self._watch.hooks.attempt(fix.name, fix.before_compile, args[0])

    def _around_fit(self, original: Any) -> Any:
        hooks = self._watch.hooks

        @wraps(original)
        def fit(model: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = None
            if not self._is_fitting and hooks.is_active and not self._watch.spans.depth:
                arguments = hooks.attempt("Keras", self._begin, model, original, args, kwargs)
            if arguments is None:
                return original(model, *args, **kwargs)
            self._refitting.follow(model, by_name(original, args, kwargs))
            try:
                while True:
                    try:
                        history = original(model, **arguments)
                    except Refit as leaving:
                        leaving.free_input()
                        self._end()
                        self._refitting.before_refit()
                    else:
                        if not self._refitting.has_refitted:
                            return history
                        self._end()  # Larger batches soon use up its epochs, and the trial goes on.
                    arguments = self._begin(model, original, args, kwargs)
            finally:
                self._refitting.follow(None, {})
                hooks.attempt("Keras", self._end)

        return fit

    def _begin(self, model: Any, original: Any, args: Args, kwargs: Dict[str, Any]) -> Any:
        """Return the arguments for `fit`, with the fixes, or None if Keras must reject them."""
        attempt, arguments = self._watch.hooks.attempt, by_name(original, args, kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return None
        compiled_at = self._compiled_at.get(model, NO_STACK)
        for fix in switched_on(self._fixes):
            fix.stack = compiled_at
            fix.hindrance = attempt(fix.name, fix.before_fit, model, arguments)
        attempt("layers", self._layers.read, model)
        self._facts.update(
            trainer="keras",
            compiled_at=compiled_at,
            steps_per_execution=steps_per_execution(model),
            jit_compile=bool(getattr(model, "jit_compile", False)),
            can_group_steps=hasattr(model, "_steps_per_execution")
            or hasattr(model, "steps_per_execution"),
        )
        if getattr(model, "_run_eagerly", None) is True:
            self._facts.update(debug_switch="run_eagerly", debug_switch_at=compiled_at)
        if self._steps is not None:
            self._steps.begin(model, arguments)
        self._is_fitting = True
        return arguments

    def _end(self) -> None:
        self._is_fitting = False
        if self._steps is not None:
            self._steps.end()
