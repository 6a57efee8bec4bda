"""Finds the steps of `fit` through its list of callbacks, which sees them in every version."""

import weakref
from typing import Any, Callable, Dict, List, Optional, Tuple

import numpy

from ...core.counting import TokenCounter
from ...core.fingerprints import some_tensors
from ...core.hooks import RAISED, Args
from ...core.phases import Phases
from ...core.readings import Readings
from ...core.steps import ANNOUNCED, WARM_UP_STEPS, Counts
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ..graph_runtime import UPDATES, Calls, loss_among
from .feeding import Feeding
from .names import defining_class, steps_per_execution


class FitSteps:
    def __init__(
        self,
        watch: Watch,
        readings: Readings,
        phases: Phases,
        log: TrainingLog,
        calls: Calls,
        backend: str,
    ) -> None:
        self.after_call: Callable[[], None] = lambda: None
        self._watch, self._facts, self._phases = watch, readings.facts, phases
        self._log, self._calls, self._backend = log, calls, backend
        self._model: Callable[[], Any] = lambda: None
        self._feeding: Optional[Feeding] = None
        self._per_call = self._per_update = 1
        self._epoch_batches = self._unapplied = self._iterations = 0
        self._validation: Any = None
        self._tokens = TokenCounter()

    def install(self, model: Any, callbacks: Any) -> None:
        patch = self._watch.hooks.patch
        patch("Keras", callbacks, "on_epoch_begin", self._before_epoch)
        if self._log.prints.is_kept:
            patch("Keras", callbacks, "on_test_end", self._keep_validation_loss)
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

    def begin(self, model: Any, arguments: Dict[str, Any]) -> None:
        """Follow a `fit` that is about to run. A generator among the arguments gets a stand-in."""
        self._per_call = steps_per_execution(model)
        self._per_update = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        feeding = self._feeding = Feeding(self._calls, arguments)
        self._facts["input_kind"] = feeding.kind
        if self._backend == "tensorflow" and not hasattr(model, "_compile_loss"):
            self._facts["input_in_graph"] = True
        examples, size = feeding.examples, feeding.batch_size
        fixed_batches = arguments.get("steps_per_epoch")
        self._log.facts["loader"] = {
            "epoch_batches": fixed_batches or (examples and size and -(-examples // size)),
            "workers": feeding.workers,
            "streams": feeding.kind == "generator",
            "batch_size": size,
            "examples": examples,
            "fixed_epoch_batches": fixed_batches,
            "epochs": int(arguments.get("epochs") or 1) - int(arguments.get("initial_epoch") or 0),
        }
        if self._model() is not model:
            self._phases.begin("model")
        self._model = weakref.ref(model)
        self._calls.announce(True)
        self._log.prints.read_weights = self._weights

    def _weights(self) -> List[Any]:
        model = self._model()
        if model is None:
            return []
        getattr(model, "jax_state_sync", bool)()  # On JAX, `fit` keeps their values to itself.
        kinds = (str(getattr(each, "compute_dtype", "")) for each in model.layers)
        self._log.prints.has_16_bits |= any("16" in each for each in kinds)
        return [
            each.numpy() for each in some_tensors(model.trainable_weights) if hasattr(each, "numpy")
        ]

    def end(self) -> None:
        if self._feeding is not None:
            self._feeding.close()
            self._feeding = None
            self._calls.announce(False)
            self._after_validation((), {})

    def _before_one_batch(self, args: Args, kwargs: Dict[str, Any]) -> Any:
        if self._calls.announced is not None or self._watch.spans.depth:
            return None
        self._facts["trainer"], self._calls.counts_batches = "keras", False
        self._calls.announce(True)
        # Each model's function has the same name, and a session's has no hook at all.
        return str(id(args[0])), args[1] if len(args) > 1 else kwargs.get("x")

    def _after_one_batch(self, token: Tuple[str, Any], result: Any) -> None:
        calls, (name, x) = self._calls, token
        calls.counts_batches = True
        calls.announce(False)
        if result is RAISED:
            return
        in_detail = self._watch.hooks.attempt_in_detail
        in_detail("batch", lambda: calls.note_batch(name, self._tokens.count_batch(x)))
        if self._log.is_kept:
            self._log.keep_loss(loss_among(result))
        calls.end_update(calls.runtimes[self._backend], name, UPDATES)

    def _is_ours(self) -> bool:
        return self._feeding is not None and not self._watch.spans.depth

    def _before_epoch(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if self._is_ours():
            self._epoch_batches = 0
            self._watch.note_epoch()
            if self._per_call > 1 and self._backend == "tensorflow":
                self._iterations = self._read_iterations()

    def _before_validation(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if self._is_ours():
            self._validation = self._watch.spans.enter()

    def _after_validation(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        entered, self._validation = self._validation, None
        if entered is not None:
            self._watch.spans.leave("evaluation", entered)

    def _keep_validation_loss(self, args: Args, kwargs: Dict[str, Any]) -> None:
        logs = (args[1] if len(args) > 1 else kwargs.get("logs")) or {}
        self._log.prints.keep_output(numpy.array([logs["loss"]] if "loss" in logs else []))

    def _before_early_hook(self, args: Args, kwargs: Dict[str, Any]) -> None:
        if args[1] == "train" and args[2] == "end":
            self._before_batch_end((args[0], *args[3:]), kwargs)

    def _before_batch_end(self, args: Args, kwargs: Dict[str, Any]) -> None:
        calls = self._calls
        if self._feeding is None or self._watch.spans.depth or calls.announced is None:
            return
        logs = args[2] if len(args) > 2 else kwargs.get("logs")
        batches = 1 if self._per_call == 1 else self._batches_in_call(args[0].params)
        if self._backend == "jax" and not calls.announced:
            # Keras took JAX's own jit before the probe came, as in a notebook.
            calls.runtimes["jax"].note_result(logs)
        del calls.announced[:]
        self._watch.hooks.attempt_in_detail("batch", self._count, batches, logs or {})
        self._epoch_batches += batches
        steps, self._unapplied = divmod(self._unapplied + batches, self._per_update)
        if steps:
            calls.end_call(calls.runtimes[self._backend], steps, ANNOUNCED, calls.began_ns)
        self.after_call()

    def _count(self, batches: int, logs: Dict[str, Any]) -> None:
        assert self._feeding is not None
        steps = self._watch.steps
        seen, steps.forwarded = steps.forwarded, Counts()
        if self._per_call > 1 or self._facts.get("input_in_graph") or not seen.samples:
            seen = self._feeding.count(self._epoch_batches, batches)
        elif not seen.positions:  # Its token ids were on the GPU by then.
            known = self._feeding.count(self._epoch_batches, batches)
            seen = known if known.positions else seen
        steps.fetched.add(seen)
        steps.backward_passes = max(steps.backward_passes, 1)
        if steps.calls < WARM_UP_STEPS:
            self._watch.note_training_call(takes_batch=False)
        # It is the epoch's running mean, but in the versions that also give a size.
        done = (self._epoch_batches + batches) // self._per_update
        if self._log.is_kept:
            self._log.keep_loss(logs.get("loss"), 1 if "size" in logs else done)

    def _batches_in_call(self, params: Dict[str, Any]) -> int:
        """Return how many batches a call took. An epoch's last call may run out of data."""
        if self._backend == "jax":
            names = [each.name for each in self._calls.announced or ()]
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
        optimizer = self._model().optimizer
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        batches = getattr(optimizer, "_iterations", None)
        return int((optimizer.iterations if batches is None else batches).numpy())
