"""The fixes that are applied to a Keras model as it is compiled and fitted."""

import importlib
from typing import Any, Dict, List, Optional

from ..adapters.keras.feeding import (
    DEFAULT_BATCH_SIZE,
    has_one_shape,
    kind_of,
    shapes_of,
    tensorflow_of,
)
from ..adapters.keras.model_fix import KerasFix
from ..adapters.keras.names import all_layers
from ..core.fix import ALREADY, NOT_FITTED

POLICIES = {"bf16": "mixed_bfloat16", "fp16": "mixed_float16"}


def _forget_functions(model: Any) -> None:
    model.train_function = model.test_function = None


class BatchSize(KerasFix):
    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        size = int(self.value)
        x: Any = arguments.get("x")
        self.stack = self.watch.stacks.here()
        if kind_of(x) == "arrays":
            before = arguments.get("batch_size") or DEFAULT_BATCH_SIZE
            arguments["batch_size"] = size
        elif kind_of(x) == "tf.data" and hasattr(x, "unbatch"):
            before = tensorflow_of(self.job.calls).pipelines.describe(x).batch_size
            if not before or not has_one_shape(x):
                return "the dataset's batches differ in shape; vary the job's own flag instead"
            arguments["x"] = x.unbatch().batch(size, shapes_of(x)[0][0] is not None).prefetch(2)
        else:
            return "the job forms its own batches; vary its own flag instead"
        if arguments.get("steps_per_epoch"):  # An epoch keeps its samples.
            arguments["steps_per_epoch"] = max(arguments["steps_per_epoch"] * before // size, 1)
        return ALREADY if before == size else None


class LrScale(KerasFix):
    """Multiplies the rate where an update uses it, so that schedules and callbacks see theirs."""

    is_traced_in = True
    _scaled: Any = None

    def apply(self) -> None:
        self._scaled = None

    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        optimizer, scale = getattr(model.optimizer, "inner_optimizer", model.optimizer), self.value
        if optimizer is self._scaled:
            return None
        if hasattr(optimizer, "_backend_update_step"):
            update = optimizer._backend_update_step
            name, scaled = "_backend_update_step", lambda g, v, lr: update(g, v, lr * float(scale))
            if optimizer.weight_decay:  # It is applied apart, at the optimizer's own rate.
                self.patches.assign(
                    optimizer, "weight_decay", optimizer.weight_decay * float(scale)
                )
        elif hasattr(optimizer, "_decayed_lr"):  # Before TensorFlow 2.11.
            rate = optimizer._decayed_lr
            name, scaled = "_decayed_lr", lambda dtype: rate(dtype) * float(scale)  # type: ignore[misc, assignment]
        else:
            return "this version of Keras hides its optimizer's rate"
        self.patches.replace(optimizer, name, scaled)
        self._scaled = optimizer
        return None


class StepsPerExecution(KerasFix):
    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        steps = int(self.value)
        if hasattr(model, "_configure_steps_per_execution"):  # tf.keras keeps it in a variable.
            before = 1 if model._steps_per_execution is None else int(model._steps_per_execution)
            model._configure_steps_per_execution(steps)
        elif hasattr(model, "steps_per_execution"):
            if (arguments.get("steps_per_epoch") or 0) % steps:
                return "it does not divide steps_per_epoch, so Keras would lengthen each epoch"
            before, model.steps_per_execution = model.steps_per_execution, steps
        else:
            return "this version of Keras has no such setting"
        if before != steps:
            _forget_functions(model)
        return ALREADY if before == steps and self.hindrance else None


class JitCompile(KerasFix):
    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        if not hasattr(model, "jit_compile"):
            return "this version of Keras has no such setting"
        if model.jit_compile:
            return self.hindrance and ALREADY
        model.jit_compile = True
        _forget_functions(model)
        return None if model.jit_compile else "Keras cannot compile this model with XLA"


class MixedPrecision(KerasFix):
    """Sets the layers' policy: at `compile` in Keras 3, and before the first layer in Keras 2."""

    _wanted_already = False

    def can_switch(self) -> bool:
        return False

    def apply(self) -> None:
        layer = importlib.import_module(self.job.package + ".layers").Layer
        if not hasattr(layer, "dtype_policy") or hasattr(layer, "_set_dtype_policy"):
            self.watch.hooks.patch(
                self.name, layer, "__init__", self._before_layer, patches=self.patches
            )

    def _before_layer(self, _args: Any, _kwargs: Dict[str, Any]) -> None:
        if self.hindrance == NOT_FITTED and not hasattr(self, "_is_set"):
            self._is_set = True
            policies = importlib.import_module("tensorflow").keras.mixed_precision
            if hasattr(policies, "set_global_policy"):
                self._wanted_already = policies.global_policy().name != "float32"
                policies.set_global_policy(POLICIES[self.value])
            else:
                policies.experimental.set_policy(POLICIES[self.value])

    def before_compile(self, model: Any) -> None:
        if not hasattr(model, "_set_dtype_policy"):
            layers = [
                each for each in (model, *all_layers(model)) if each.compute_dtype == "float32"
            ]
            self._wanted_already = model.compute_dtype != "float32" and self.hindrance == NOT_FITTED
            for layer in layers:
                layer.dtype_policy = POLICIES[self.value]
        for last in _output_layers(model):
            for layer in (last, *all_layers(last)):
                if hasattr(layer, "_set_dtype_policy"):
                    layer._set_dtype_policy("float32")
                else:
                    layer.dtype_policy = "float32"

    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        if self._wanted_already:
            return ALREADY
        types = {
            getattr(each, "compute_dtype", None) or each._compute_dtype
            for each in all_layers(model)
            if each.weights
        }
        return None if types & {"float16", "bfloat16"} else "no layer with weights took the policy"


def _output_layers(model: Any) -> List[Any]:
    outputs = getattr(model, "outputs", None) or []
    last = [each._keras_history[0] for each in outputs if hasattr(each, "_keras_history")]
    found = []
    for layer in last or model.layers[-1:]:
        nested = hasattr(layer, "layers") and layer.layers
        found += _output_layers(layer) if nested else [layer] * hasattr(layer, "trainable")
    return found


class Workers(KerasFix):
    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        workers = max(int(self.value), 1)
        x: Any = arguments.get("x")
        if kind_of(x) != "PyDataset":
            return "only a PyDataset, a Sequence or a tf.data map can take workers"
        self.stack = self.watch.stacks.here()
        if hasattr(type(x), "workers"):
            before, x.workers = x.workers, workers
        else:
            before, arguments["workers"] = arguments.get("workers", 1), workers
        return ALREADY if before == workers and self.hindrance else None


class DebugOff(KerasFix):
    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        if not getattr(model, "_run_eagerly", False):
            return self.hindrance and "the job turns no debug switch on"
        model.run_eagerly = False
        if hasattr(model, "_resolve_auto_jit_compile"):
            model.jit_compile = model._resolve_auto_jit_compile()
        _forget_functions(model)
        return None


FIXES: Dict[str, Any] = {
    "batch_size": BatchSize,
    "lr_scale": LrScale,
    "workers": Workers,
    "debug": DebugOff,
    "steps_per_execution": StepsPerExecution,
    "jit_compile": JitCompile,
    "mixed_precision": MixedPrecision,
}
