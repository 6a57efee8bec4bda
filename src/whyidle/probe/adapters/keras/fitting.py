"""Follows `fit` through its list of callbacks, which sees every step in every version."""

import contextlib
import weakref
from typing import Any, Dict, Optional, Tuple

from ...core import patches, records
from ...core.clock import now_ns
from ...core.counting import TokenCounter
from ...core.hooks import RAISED, Args, signed_as
from ...core.stacks import NO_STACK
from ...core.transparent import wraps
from ...core.watch import WARM_UP_STEPS, Counts
from ...fixes.keras import Changes
from ..graph_runtime import UPDATES, loss_among
from .feeding import Feeding
from .layers import Layers
from .names import by_name, defining_class
from .refitting import Refit, Refitting


class Fitting:
    def __init__(
        self, loop: Any, backend: str, layers: Layers, changes: Changes, on_torch: bool
    ) -> None:
        self._loop = loop
        self._backend = backend
        self._layers = layers
        self._changes = changes
        self._on_torch = on_torch  # Where the probe for PyTorch finds the steps itself.
        self._compiled_at: Any = weakref.WeakKeyDictionary()
        self._model: Any = None
        self._latest_model: Any = lambda: None
        self._feeding: Optional[Feeding] = None
        self._per_call = self._per_update = 1
        self._epoch_batches = self._unapplied = self._iterations = 0
        self._validation: Any = None
        self._tokens = TokenCounter()
        self._refitting = Refitting(loop)
        if loop.trial is not None and not on_torch:
            loop.trial.trainer = self._refitting

    def install(self, model: Any, callbacks: Any) -> None:
        for name in ("fit", "fit_generator", "compile"):
            if hasattr(model, name):
                owner = defining_class(model, name)
                around = self._around_compile if name == "compile" else self._around_fit
                original = getattr(owner, name)
                patches.replace(owner, name, signed_as(original, around(original)))
        if self._on_torch:
            return
        patch = self._loop.hooks.patch
        patch("Keras", callbacks, "on_epoch_begin", self._before_epoch)
        owner = defining_class(model, "train_on_batch")
        patch("Keras", owner, "train_on_batch", self._before_one_batch, self._after_one_batch)
        if not hasattr(callbacks, "on_train_batch_end"):  # Keras 2.2 and before.
            patch("Keras", callbacks, "on_batch_end", self._before_batch_end)
        elif hasattr(callbacks, "_call_batch_end_hook") or not hasattr(
            callbacks, "_call_batch_hook"
        ):
            patch("Keras", callbacks, "on_train_batch_end", self._before_batch_end)
        else:  # Before TensorFlow 2.3, fit calls neither that nor evaluate.
            patch("Keras", callbacks, "_call_batch_hook", self._before_early_hook)
            patch("Keras", callbacks, "on_test_begin", self._before_validation)
            patch("Keras", callbacks, "on_test_end", self._after_validation)

    def _around_compile(self, original: Any) -> Any:
        @wraps(original)
        def compile(model: Any, *args: Any, **kwargs: Any) -> Any:
            self._loop.hooks.attempt("Keras", self._before_compile, model)
            return original(model, *args, **kwargs)

        return compile

    def _before_compile(self, model: Any) -> None:
        self._compiled_at[model] = self._loop.watch.here()
        self._changes.before_compile(model)

    def _around_fit(self, original: Any) -> Any:
        loop = self._loop

        @wraps(original)
        def fit(model: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = None
            if self._model is None and loop.watch.active and not loop.watch.depth:
                arguments = loop.hooks.attempt("Keras", self._begin, model, original, args, kwargs)
            if arguments is None:
                return original(model, *args, **kwargs)
            if loop.trial is not None and not self._on_torch:
                self._refitting.follow(model, by_name(original, args, kwargs))
            try:
                while True:
                    with contextlib.suppress(Refit):
                        return original(model, **arguments)
                    self._end()
                    self._refitting.before_refit()
                    arguments = self._begin(model, original, args, kwargs)
            finally:
                self._refitting.follow(None, {})
                loop.hooks.attempt("Keras", self._end)

        return fit

    def _begin(self, model: Any, original: Any, args: Args, kwargs: Dict[str, Any]) -> Any:
        loop, arguments = self._loop, by_name(original, args, kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return None  # Keras will say what is wrong with them.
        compiled_at = self._compiled_at.get(model, NO_STACK)
        self._changes.before_fit(model, arguments, compiled_at)
        loop.hooks.attempt("layers", self._layers.read, model)
        per_call = getattr(model, "steps_per_execution", None) or getattr(
            model, "_steps_per_execution", None
        )
        self._per_call = (
            1 if per_call is None else int(per_call if type(per_call) is int else per_call.numpy())
        )
        self._per_update = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        loop.facts.update(
            trainer="keras",
            compiled_at=compiled_at,
            steps_per_execution=self._per_call,
            jit_compile=bool(getattr(model, "jit_compile", False)),
            can_group_steps=hasattr(model, "_steps_per_execution")
            or hasattr(model, "steps_per_execution"),
        )
        if getattr(model, "_run_eagerly", None) is True:
            loop.facts.update(debug_switch="run_eagerly", debug_switch_at=compiled_at)
        if self._on_torch:
            self._model = model
            return arguments
        feeding = self._feeding = Feeding(loop, arguments)
        loop.facts["input_kind"] = feeding.kind
        if self._backend == "tensorflow" and not hasattr(model, "_compile_loss"):
            loop.facts["input_in_graph"] = True
        if loop.trial is not None:
            whole = (
                feeding.examples
                and feeding.batch_size
                and -(-feeding.examples // feeding.batch_size)
            )
            loop.trial.facts["loader"] = {
                "epoch_batches": arguments.get("steps_per_epoch") or whole,
                "workers": feeding.workers,
                "streams": feeding.kind == "generator",
                "batch_size": feeding.batch_size,
                "examples": feeding.examples,
                "fixed_epoch_batches": arguments.get("steps_per_epoch"),
            }
        if self._latest_model() is not model:
            loop.begin_phase("model")
        self._model, self._latest_model = model, weakref.ref(model)
        loop.calls.announce(True)
        return arguments

    def _end(self) -> None:
        self._model = None
        if self._feeding is not None:
            self._feeding.close()
            self._feeding = None
            self._loop.calls.announce(False)
            self._after_validation((), {})

    def _before_one_batch(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        loop = self._loop
        if loop.calls.announced is not None or loop.watch.depth:
            return None
        loop.facts["trainer"], loop.calls.counts_batches = "keras", False
        loop.calls.announce(True)
        return str(id(args[0])), args[1] if len(args) > 1 else kwargs.get("x")

    def _after_one_batch(self, token: Tuple[str, Any], result: Any) -> None:
        """Each model has a function of the same name, and a session's has no hook at all."""
        loop, (name, x) = self._loop, token
        loop.calls.counts_batches = True
        loop.calls.announce(False)
        if result is RAISED:
            return
        if loop.in_detail:
            loop.calls.note_batch(name, self._tokens.count_batch(x))
        if loop.trial is not None:
            loop.trial.log.keep_loss(loss_among(result))
        loop.calls.end_update(loop.calls.runtimes[self._backend], name, UPDATES)

    def _is_ours(self) -> bool:
        return self._feeding is not None and not self._loop.watch.depth

    def _before_epoch(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if self._is_ours():
            self._epoch_batches = 0
            self._loop.watch.journal.write(records.Epoch(now_ns()))
            if self._per_call > 1 and self._backend == "tensorflow":
                self._iterations = self._read_iterations()

    def _before_validation(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if self._is_ours():
            self._validation = self._loop.watch.enter()

    def _after_validation(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        entered, self._validation = self._validation, None
        if entered is not None:
            self._loop.watch.leave("evaluation", entered)

    def _before_early_hook(self, args: Args, kwargs: Dict[str, Any]) -> None:
        if args[1] == "train" and args[2] == "end":
            self._before_batch_end((args[0], *args[3:]), kwargs)

    def _before_batch_end(self, args: Args, kwargs: Dict[str, Any]) -> None:
        loop = self._loop
        if self._feeding is None or loop.watch.depth:
            return
        batches = 1 if self._per_call == 1 else self._batches_in_call(args[0].params)
        if self._backend == "jax" and not loop.calls.announced:
            # Keras took JAX's own jit before the probe came, as in a notebook.
            loop.calls.runtimes["jax"].note_result(args[2] if len(args) > 2 else kwargs.get("logs"))
        del loop.calls.announced[:]
        if loop.in_detail:
            self._look_closely(batches, (args[2] if len(args) > 2 else kwargs.get("logs")) or {})
        self._epoch_batches += batches
        steps, self._unapplied = divmod(self._unapplied + batches, self._per_update)
        if steps:
            loop.calls.end_call(
                loop.calls.runtimes[self._backend], steps, False, loop.calls.began_ns
            )
        if self._refitting.is_due:
            self._refitting.leave_fit()

    def _look_closely(self, batches: int, logs: Dict[str, Any]) -> None:
        assert self._feeding is not None
        loop, watch = self._loop, self._loop.watch
        seen, watch.forwarded = watch.forwarded, Counts()
        if self._per_call > 1 or loop.facts.get("input_in_graph") or not seen.samples:
            seen = self._feeding.count(self._epoch_batches, batches)
        elif not seen.positions:  # Its token ids were on the GPU by then.
            known = self._feeding.count(self._epoch_batches, batches)
            seen = known if known.positions else seen
        watch.fetched.add(seen)
        watch.backward_passes = max(watch.backward_passes, 1)
        if loop.training_calls < WARM_UP_STEPS:
            watch.note_training_call(takes_batch=False)
        if loop.trial is not None:
            # It is the epoch's running mean, but in the versions that also give a size.
            done = (self._epoch_batches + batches) // self._per_update
            loop.trial.log.keep_loss(logs.get("loss"), 1 if "size" in logs else done)

    def _batches_in_call(self, params: Dict[str, Any]) -> int:
        """An epoch's last call may run out of data."""
        if self._backend == "jax":
            names = [each.name for each in self._loop.calls.announced]
            one_by_one = len(names) > 1 or names == ["train_step"]
            return len(names) if one_by_one else self._per_call
        if self._epoch_batches + self._per_call < (params.get("steps") or 0):
            return self._per_call
        done = self._read_iterations() - self._iterations - self._epoch_batches
        if done <= 0:  # A train_step of the job's own has other optimizers.
            done = (
                params.get("steps") or self._epoch_batches + self._per_call
            ) - self._epoch_batches
        return min(max(done, 1), self._per_call)

    def _read_iterations(self) -> int:
        optimizer = self._model.optimizer
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        batches = getattr(optimizer, "_iterations", None)
        return int((optimizer.iterations if batches is None else batches).numpy())
