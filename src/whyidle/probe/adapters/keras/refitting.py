"""Switches Keras's fixes in a trial, by leaving `fit` and calling it again on the same model."""

import functools
import importlib
import itertools
import operator
import threading
import traceback
from typing import Any, Dict, List, Optional, Tuple

import numpy

from ...core.counting import named_leaves
from ...core.fix import FixSet
from ...core.heap import has_room_for
from ...core.training_log import TrainingLog
from ...core.trial import SNAPSHOT_CALL, Trainer
from ...core.watch import Watch
from ...plan import Block
from .feeding import has_one_shape, kind_of
from .model_fix import switched_on

# All that a fix changes on a model, with the functions that were compiled for those values.
STATE = (
    *("steps_per_execution", "_steps_per_execution", "_jit_compile", "_run_eagerly"),
    *("train_function", "test_function", "train_tf_function"),
)
HELD_ROWS = 256  # In each batch of arrays, whatever the size of training's.
MOST_HELD_BATCHES = 64


class Refit(BaseException):
    """Leaves `fit`. It is no Exception, so that neither Keras nor a hook catches it."""

    def free_input(self) -> None:
        """Free the input of the `fit` that was left, on another thread.

        A tf.data iterator can take a minute to end, in whichever step the collector finds it.
        """
        frames = (frame for frame, _ in traceback.walk_tb(self.__traceback__))
        values = (each for frame in frames for each in frame.f_locals.values())
        held = [vars(each) for each in values if type(each).__name__.endswith("EpochIterator")]
        traceback.clear_frames(self.__traceback__)
        self.__traceback__ = None
        for attributes in held:
            threading.Thread(target=attributes.clear, daemon=True).start()


class Refitting(Trainer):
    def __init__(self, watch: Watch, log: TrainingLog, fixes: FixSet, package: str) -> None:
        self._package = package
        self._watch, self._log, self._fix_set = watch, log, fixes
        self._block: Optional[Block] = None  # There is none outside a trial.
        self._is_due = False
        self._model: Any = None
        self._states: Dict[Tuple[Any, ...], Dict[str, Any]] = {}
        self._fixes: Tuple[Any, ...] = ()
        self._snapshot: List[Tuple[Any, Any]] = []
        self._held: List[Any] = []
        self._held_losses: Optional[List[str]] = None
        self.has_refitted = False

    def follow(self, model: Any, arguments: Dict[str, Any]) -> None:
        """Note that a `fit` of the job's own begins or, with no model, that it has ended."""
        # A generator or a PyDataset would still be read by the threads of the last fit.
        can_refit = kind_of(arguments.get("x")) in ("arrays", "tf.data")
        self._model = model if can_refit and hasattr(model, "make_train_function") else None
        self._arguments, self._states, self._fixes, self._held = dict(arguments), {}, (), []

    def can_refit(self) -> bool:
        return self._model is not None and self._block is not None

    @property
    def _replay(self) -> Optional[str]:
        return self._block.replay if self._block else None

    def _switched_on(self) -> Tuple[Any, ...]:
        return tuple(fix for fix in switched_on(self._fix_set) if not fix.is_from_start)

    def begin_block(self, block: Block) -> None:
        self._block = block
        is_wanted = self._switched_on() != self._fixes or self._replay
        self._is_due, self._held_losses = bool(is_wanted and self.can_refit()), None

    def leave_fit_if_due(self) -> None:
        if self._is_due:
            self._is_due, self.has_refitted = False, True
            self._sync()
            raise Refit

    def before_refit(self) -> None:
        model = self._model
        self._states[self._fixes] = {
            name: vars(model)[name] for name in STATE if name in vars(model)
        }
        self._fixes = self._switched_on()
        vars(model).update(self._states.get(self._fixes) or self._states[()])
        if self._fixes not in self._states and any(fix.is_traced_in for fix in self._fixes):
            model.train_function = None
        if self._block and self._replay == "continued":
            utils = importlib.import_module(self._package + ".utils")
            getattr(utils, "set_random_seed", bool)(self._block.first_batch)
        if self._replay == "held":
            entered = self._watch.spans.enter()
            try:
                self._held_losses = [repr(self._loss_of(each)) for each in self._held_batches()]
            finally:
                self._watch.spans.leave_unclaimed(entered)
        elif self._block and self._block.begins_comparison:
            self._restore()

    def after_call(self) -> None:
        if self._watch.steps.calls == SNAPSHOT_CALL and self._block and self._block.keeps_snapshot:
            variables = self._variables() if self.can_refit() else []
            if has_room_for(4 * sum(functools.reduce(operator.mul, v.shape, 1) for v in variables)):
                self._snapshot = [(each, each.numpy().copy()) for each in variables]

    def begin_timed_steps(self) -> None:
        if self._replay == "train":
            self._restore()

    def block_facts(self) -> Dict[str, Any]:
        if self._switched_on() != self._fixes:
            return {"unswitchable": [fix.name for fix in self._switched_on()]}
        return {"cuts_epochs": self.has_refitted}

    def checked_facts(self) -> Dict[str, Any]:
        if not (self._replay and self._snapshot and self.can_refit()):
            return {}
        held = (
            {}
            if self._held_losses is None
            else {"losses": self._held_losses, "sizes": [], "is_set_aside": True}
        )
        self._sync()
        rate = self._model.optimizer.learning_rate
        return {
            "rewound": True,
            "rates": [] if callable(rate) else [float(numpy.asarray(rate))],
            **held,
        }

    def _sync(self) -> None:
        """Bring the variables up to date. On JAX, `fit` keeps their values to itself."""
        getattr(self._model, "jax_state_sync", bool)()

    def _variables(self) -> List[Any]:
        self._sync()
        own = self._model.optimizer.variables
        return [*self._model.weights, *(own() if callable(own) else own)]

    def _restore(self) -> None:
        self._sync()
        for variable, values in self._snapshot:
            variable.assign(values)

    def _held_batches(self) -> List[Any]:
        """Return batches of the validation data or, where `fit` has none, of the training data."""
        arguments, first = self._arguments, 0
        data: Any = arguments.get("validation_data")
        if data is None or kind_of(data) not in ("arrays", "tf.data"):
            data = arguments["x"]
            if kind_of(data) == "arrays":
                data = (data, arguments.get("y"), arguments.get("sample_weight"))
                first = self._log.facts["loader"]["examples"] * bool(
                    arguments.get("validation_split")
                )
        if not self._held and kind_of(data) == "tf.data":
            # Batched anew, they hold the same rows whatever batch size the job has been given.
            data = data.unbatch().batch(HELD_ROWS) if has_one_shape(data) else data
            self._held = list(itertools.islice(data, MOST_HELD_BATCHES))
        elif not self._held:
            rows = named_leaves(data[0])[0][1].shape[0]
            size = min(HELD_ROWS, rows - first)
            starts = range(first, rows - size + 1, max((rows - first) // MOST_HELD_BATCHES, size))
            self._held = [_rows(tuple(data), slice(start, start + size)) for start in starts]
        return self._held

    def _loss_of(self, batch: Any) -> float:
        self._model.reset_metrics()
        parts = batch if isinstance(batch, tuple) else (batch,)
        return float(self._model.test_on_batch(*parts, return_dict=True)["loss"])


def _rows(value: Any, rows: slice) -> Any:
    if isinstance(value, dict):
        return {name: _rows(each, rows) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_rows(each, rows) for each in value)
    return None if value is None else value[rows]
