"""TensorFlow 2's devices, batches, optimizers and profiler."""

import os
import sys
from typing import Any, Dict, List, Optional

from ...core.clock import now_ns
from ...core.counting import TokenCounter, is_numpy, named_leaves
from ...core.hooks import RAISED, Args
from ...core.padding import Leaf
from ...core.readings import Readings
from ...core.steps import Counts
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ...core.window import Window
from ..graph_runtime import UPDATES, Calls, GraphRuntime, Repeats
from .pipelines import Pipelines

SESSION_MODULE = "tensorflow.python.profiler.internal._pywrap_profiler"
# Before TensorFlow 2.2.
EARLY_PROFILER_MODULE = "tensorflow.python.eager.profiler"


def basic_settings(tf: Any) -> Dict[str, Any]:
    return {
        "framework": "tensorflow " + tf.__version__,
        "device": "cpu",
        "gpu_build": bool(tf.test.is_built_with_cuda()),
    }


class TensorFlow(GraphRuntime):
    def __init__(
        self,
        tf: Any,
        watch: Watch,
        readings: Readings,
        log: TrainingLog,
        calls: Calls,
        pipelines: Pipelines,
    ) -> None:
        super().__init__(watch, readings, log)
        self.pipelines = pipelines
        self.replicas: List[str] = []
        self._tf, self._calls = tf, calls
        self._tokens = TokenCounter()
        self._on_gpu = self._in_optimizer = False
        self._profiler: Any = None
        self._settings: Optional[Dict[str, Any]] = None

    def runs_eagerly(self) -> bool:
        return bool(self._tf.executing_eagerly())

    def leaves(self, value: Any) -> List[Any]:
        return [leaf for _, leaf in named_leaves(value) if leaf.shape is not None]

    def count(self, function: Any, args: Args, result: Any, steps: int) -> Counts:
        self.pipelines.last_batch = None
        for each in args:
            if hasattr(each, "get_next") or hasattr(each, "element_spec"):
                self._readings.facts["input_in_graph"] = True
                return Counts(round(steps * self.pipelines.use(each).mean_batch_size))
        return self.count_batch(args) if steps == 1 else Counts()

    def count_batch(self, batch: Any) -> Counts:
        total = Counts()
        for share in self._by_replica(batch):
            tensors = [leaf for leaf in named_leaves(share) if _is_batched(leaf[1])]
            readable = _on_host(tensors, everything=self._log.is_kept)
            self._log.keep_batch([each for _, each in readable])
            if self._log.prints.is_kept:
                self._log.prints.keep_batch(self._log.prints.sample([n for _, n in readable]))
            if tensors:
                total.add(self._tokens.count(int(tensors[0][1].shape[0]), readable))
        return total

    def _by_replica(self, batch: Any) -> List[Any]:
        if not self.replicas:
            return [batch]
        nest = self._tf.nest

        def of_replica(index: int) -> Any:
            return nest.map_structure(lambda x: x.values[index] if _is_per_replica(x) else x, batch)

        spread = any(map(_is_per_replica, nest.flatten(batch)))
        return [of_replica(index) for index in range(len(self.replicas))] if spread else [batch]

    def watch_optimizer(self, kind: Any, method: str) -> None:
        watch, calls = self._watch, self._calls

        def before(args: Args, _kwargs: Dict[str, Any]) -> Any:
            calls.mark(UPDATES)
            strategy = self._tf.distribute.get_strategy() if watch.steps.calls < 2 else None
            if strategy is not None and strategy.num_replicas_in_sync > 1:
                self.replicas = list(strategy.extended.worker_devices)
            if calls.inside and calls.repeats is None and not self.runs_eagerly():
                calls.repeats = watch.hooks.attempt("repeats", _Iterations, self._tf, args[0])
            outermost = not (calls.inside or self._in_optimizer or watch.spans.depth)
            if not outermost or calls.announced is not None or not self.runs_eagerly():
                return None
            # A strategy runs this once for each replica, on threads of its own.
            context = self._tf.distribute.get_replica_context() if self.replicas else None
            if context is not None and int(context.replica_id_in_sync_group):
                return None
            self._in_optimizer = True
            return str(id(args[0]))

        def after(name: str, result: Any) -> None:
            self._in_optimizer = False
            if result is not RAISED:
                calls.end_update(self, name, UPDATES)

        watch.hooks.patch("optimizer", kind, method, before, after)

    def drain(self) -> None:
        wait = getattr(getattr(self._tf.test, "experimental", None), "sync_devices", None)
        if self._on_gpu and wait is not None:
            wait()
        elif self._on_gpu and self.runs_eagerly():
            (self._tf.constant(0.0) + 1).numpy()  # The GPU has one stream for computing.

    def read_settings(self) -> Dict[str, Any]:
        if self._settings is None:
            self._settings = dict(basic_settings(self._tf), **self._devices())
        facts = dict(self._settings, **self.pipelines.facts())
        forced = getattr(self._tf.config, "functions_run_eagerly", None)
        if forced is not None and forced():
            facts["debug_switch"] = "run_functions_eagerly"
            facts["debug_switch_at"] = self.pipelines.forced_eager_at
        return facts

    def _devices(self) -> Dict[str, Any]:
        config = self._tf.config.experimental
        gpus = config.get_visible_devices("GPU")
        self._on_gpu = bool(gpus)
        used = [self._tf.DeviceSpec.from_string(name) for name in self.replicas]
        kinds = {"GPU": "cuda", "CPU": "cpu"}
        names = [
            "%s:%d" % (kinds.get(d.device_type, d.device_type), d.device_index or 0) for d in used
        ]
        facts: Dict[str, Any] = {"devices": names if len(names) > 1 else []}
        if gpus:
            details: Dict[str, Any] = getattr(config, "get_device_details", lambda gpu: {})(gpus[0])
            facts.update(device=(names or ["cuda:0"])[0], device_name=details.get("device_name"))
        return facts

    def memory_use(self) -> Dict[str, Any]:
        read = getattr(self._tf.config.experimental, "get_memory_info", None)
        return {"peak_bytes": int(read("GPU:0")["peak"])} if read and self._on_gpu else {}

    def _profiler_module(self) -> Any:
        module = sys.modules.get(SESSION_MODULE)
        if hasattr(module, "ProfilerSession") and "tensorflow.python.profiler.trace" in sys.modules:
            return module
        __import__(EARLY_PROFILER_MODULE)
        return sys.modules[EARLY_PROFILER_MODULE]

    def yield_profiler(self, window: Window) -> None:
        module = self._profiler_module()
        name = "ProfilerSession" if hasattr(module, "ProfilerSession") else "start"
        self._watch.hooks.patch("window", module, name, window.yield_to_job)

    def start_profiler(self, folder: str) -> None:
        module = self._profiler_module()
        if not hasattr(module, "ProfilerSession"):
            return module.start()  # type: ignore[no-any-return]
        # Not through the public call, which would make the job's own raise before we could yield.
        self._profiler = module.ProfilerSession()
        self._profiler.start(folder, {})
        with self._tf.profiler.experimental.Trace("whyidle_clock_%d" % now_ns()):
            return None

    def stop_profiler(self, folder: str, keeps_running: bool) -> None:
        if self._profiler is None:
            with open(os.path.join(folder, "events.pb"), "wb") as file:
                file.write(self._profiler_module().stop())
        else:
            profiler, self._profiler = self._profiler, None
            profiler.export_to_tb()


class _Iterations(Repeats):
    """The optimizer's own count tells how many steps a call made."""

    def __init__(self, tf: Any, optimizer: Any) -> None:
        self._optimizer, self._calls = optimizer, 0
        with tf.init_scope():
            self._before = self._read()

    def _read(self) -> int:
        counter = getattr(self._optimizer, "_iterations", None)
        return 0 if counter is None else int(counter.numpy())

    def steps(self) -> int:
        before, self._before, self._calls = self._before, self._read(), self._calls + 1
        # Reading it waits for a GPU, so that ends as soon as it can.
        self.is_single = self._calls == 1 and self._before - before <= 1
        return max(self._before - before, 1)


def _is_per_replica(value: Any) -> bool:
    return type(value).__name__ == "PerReplica"


def _is_batched(tensor: Any) -> bool:
    return "Variable" not in type(tensor).__name__ and len(tensor.shape) > 0


def _on_host(tensors: List[Leaf], everything: bool) -> List[Leaf]:
    """Return as NumPy arrays the token ids that are on the host or, for a checksum, everything."""
    readable = []
    for name, tensor in tensors:
        if is_numpy(tensor):
            readable.append((name, tensor))
        elif "CPU" in getattr(tensor, "backing_device", "") and (
            everything or tensor.dtype.is_integer
        ):
            readable.append((name, tensor.numpy()))
    return readable
