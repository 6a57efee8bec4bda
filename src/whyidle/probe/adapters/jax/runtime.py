"""JAX's devices, batches and profiler."""

import sys
from collections import Counter
from typing import Any, Dict, List

from ...core.clock import now_ns
from ...core.counting import TokenCounter, is_numpy, named_leaves
from ...core.hooks import Args
from ...core.readings import Readings
from ...core.steps import Counts
from ...core.training_log import TrainingLog
from ...core.watch import Watch
from ..graph_runtime import GraphRuntime
from .backlog import Backlog

CALLS_COMPARED = 3


class _Notes:
    def __init__(self) -> None:
        self.calls = 0
        self.batch: List[int] = []  # Positions among the arguments' leaves.
        self.leaf_count = 0
        self.previous: Dict[int, Any] = {}


class Jax(GraphRuntime):
    def __init__(self, jax: Any, watch: Watch, readings: Readings, log: TrainingLog) -> None:
        super().__init__(watch, readings, log)
        self._jax = jax
        self._backlog = Backlog(lambda at_ns: setattr(self, "busy_until_ns", at_ns))
        self._tokens = TokenCounter()
        self._devices: List[Any] = []
        self._smallest: Dict[int, int] = {}  # Its place among a result's arrays, by their number.
        self.is_busy = self._backlog.is_busy  # type: ignore[method-assign]
        self.drain = self._backlog.drain  # type: ignore[method-assign]

    def close(self) -> None:
        self._backlog.close()

    def leaves(self, value: Any) -> List[Any]:
        return self._jax.tree_util.tree_leaves(value)  # type: ignore[no-any-return]

    def is_traced(self, value: Any) -> bool:
        return any(isinstance(leaf, self._jax.core.Tracer) for leaf in self.leaves(value))

    def note_result(self, result: Any) -> None:
        # It follows the smallest array, which costs the least memory to hold on to.
        top = result if type(result) is tuple else ()
        arrays = [each for each in top if getattr(each, "ndim", None) == 0][-1:]
        if not (arrays and hasattr(arrays[0], "is_deleted")):
            arrays = [leaf for leaf in self.leaves(result) if hasattr(leaf, "is_deleted")]
        if not arrays or isinstance(arrays[0], self._jax.core.Tracer):
            return
        if len(arrays) not in self._smallest:
            self._smallest[len(arrays)] = min(range(len(arrays)), key=lambda n: arrays[n].size)
        self._backlog.note(arrays[self._smallest[len(arrays)]])
        if self._watch.steps.calls < CALLS_COMPARED:
            first = next(leaf for leaf in self.leaves(result) if hasattr(leaf, "is_deleted"))
            self._devices = sorted(first.sharding.addressable_devices, key=lambda each: each.id)

    def note_state(self, state: Any) -> None:
        def weights() -> List[Any]:
            arrays = [each for each in self.leaves(state) if hasattr(each, "is_deleted")]
            whole = (each for each in arrays if each.ndim and not each.is_deleted())
            return [each for each in whole if each.is_fully_addressable]

        if self._log.prints.is_kept:
            self._log.prints.read_weights = weights

    def count(self, function: Any, args: Args, result: Any, steps: int) -> Counts:
        leaves = self.leaves(args)
        if function.notes is None or function.notes.leaf_count != len(leaves):
            function.notes = _Notes()
        notes = function.notes
        if notes.calls < CALLS_COMPARED:
            _find_batch(notes, leaves, self.leaves(result))
        batch = [leaves[position] for position in notes.batch]
        if not batch:
            return Counts()
        names = {id(leaf): name for name, leaf in named_leaves(args[-2:])}
        readable = [(names.get(id(leaf), ""), _on_host(leaf)) for leaf in batch]
        readable = [(name, leaf) for name, leaf in readable if leaf is not None]
        self._log.keep_batch([leaf for _, leaf in readable])
        if self._log.prints.is_kept:
            self._log.prints.keep_batch(self._log.prints.sample(batch))
        samples = batch[0].shape[0]
        scanned = function.repeats.length if function.repeats else None
        if scanned and scanned != samples:
            return Counts()  # It picks its batches itself.
        if scanned or function.name.startswith("pmap:"):  # The first axis is not the batch's.
            samples *= batch[0].shape[1] if batch[0].ndim > 1 else 1
            readable = [(n, a.reshape(-1, *a.shape[2:])) for n, a in readable if a.ndim > 1]
        return self._tokens.count(samples, readable)

    def read_settings(self) -> Dict[str, Any]:
        jax = self._jax
        devices = self._devices or jax.local_devices()[:1]
        kind = {"gpu": "cuda"}.get(devices[0].platform, devices[0].platform)
        indices = [each.local_hardware_id if kind == "cuda" else each.id for each in devices]
        names = ["%s:%d" % (kind, index) for index in indices]
        facts = {
            "framework": "jax " + jax.__version__,
            "device": "cpu" if kind == "cpu" else names[0],
            "devices": names if len(names) > 1 else [],
            "device_name": None if kind == "cpu" else devices[0].device_kind,
            "gpu_build": any(name.startswith("jax_plugins.") for name in list(sys.modules)),
        }
        for switch in ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit"):
            if getattr(jax.config, switch, False):
                facts["debug_switch"] = switch
        return facts

    def memory_use(self) -> Dict[str, Any]:
        statistics = (self._devices[0].memory_stats() if self._devices else None) or {}
        peak_bytes = statistics.get("peak_bytes_in_use")
        return (
            {"peak_bytes": peak_bytes} if peak_bytes and self._devices[0].platform != "cpu" else {}
        )

    def start_profiler(self, folder: str) -> None:
        profiler, options = self._jax.profiler, {}
        if hasattr(profiler, "ProfileOptions"):
            chosen = options["profiler_options"] = profiler.ProfileOptions()
            chosen.python_tracer_level, chosen.enable_hlo_proto = 0, False
        profiler.start_trace(folder, **options)
        with profiler.TraceAnnotation("whyidle_clock_%d" % now_ns()):
            pass

    def stop_profiler(self, folder: str, keeps_running: bool) -> None:
        self._jax.profiler.stop_trace()


def _find_batch(notes: _Notes, inputs: List[Any], outputs: List[Any]) -> None:
    """Find the batch among a step's arguments: it changes, and does not come back as state does."""

    def form(leaf: Any) -> Any:
        return getattr(leaf, "shape", ()), str(getattr(leaf, "dtype", ""))

    returned, rest = Counter(map(form, outputs)), []
    for position, leaf in enumerate(inputs):
        shape, dtype = form(leaf)
        is_key = dtype.startswith("key") or (dtype == "uint32" and shape[-1:] == (2,))
        if returned[shape, dtype] > 0:
            returned[shape, dtype] -= 1
        elif shape and not is_key:
            rest.append(position)
    # An optimizer's moments go in, have the gradients' shapes, and do not come out.
    rest = [each for each in rest if form(inputs[each]) not in returned] or rest
    changed = [each for each in rest if notes.previous.get(each, inputs[each]) is not inputs[each]]
    notes.calls, notes.leaf_count = notes.calls + 1, len(inputs)
    notes.previous = {each: inputs[each] for each in rest if notes.calls < CALLS_COMPARED}
    chosen = changed or [each for each in rest if is_numpy(inputs[each])] or rest
    sizes = Counter(inputs[each].shape[0] for each in chosen[::-1])
    notes.batch = [each for each in chosen if inputs[each].shape[0] == sizes.most_common(1)[0][0]]


def _on_host(leaf: Any) -> Any:
    """Return a leaf as a NumPy array, or None if reading it would make the host wait."""
    if is_numpy(leaf):
        return leaf
    if leaf.dtype.kind != "i" or leaf.is_deleted() or not leaf.is_ready():
        return None
    on_cpu = all(device.platform == "cpu" for device in leaf.sharding.device_set)
    return sys.modules["numpy"].asarray(leaf) if on_cpu and leaf.is_fully_addressable else None
