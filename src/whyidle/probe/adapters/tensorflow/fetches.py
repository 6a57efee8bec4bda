"""Works out what a session's run is for, from the operations that its fetches depend on."""

import re
import weakref
from collections.abc import Mapping
from typing import Any, Dict, List, Optional, Set, Tuple

from ...core.padding import is_token_ids
from ..graph_runtime import DIFFERENTIATES, UPDATES

MOST_RUNS = 256

_APPLIES = re.compile(r"(Resource)?(Sparse)?Apply")
_ASSIGNS = re.compile(r"Assign|(Resource)?Scatter")
_INPUTS = re.compile(r"QueueDequeue|(MultiDevice)?IteratorGetNext(Sync|FromShard)?$|Unstage")
_COMPUTES = re.compile(r"MatMul|Conv\dD|Einsum|RNN|LSTM")
_GPU = re.compile(r"gpu:(\d+)", re.IGNORECASE)


def flatten(value: Any) -> List[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [leaf for each in value for leaf in flatten(each)]
    return [value]


class Run:
    def __init__(self, graph: Any, fetches: List[Any], fed: List[Any]) -> None:
        self.has_run = False
        fed_names = {name for each in fed for name in _tensor_names(graph, each)}
        roots = [_operation(graph, each) for each in fetches]
        operations, inputs = _ancestors([each for each in roots if each is not None], fed_names)
        types = {each.type for each in operations}
        # Initialisers and moving averages assign too, but depend on no gradient.
        differentiates = any("gradients" in each.name for each in operations)
        writes = _APPLIES if any(map(_APPLIES.match, types)) else differentiates and _ASSIGNS
        updates = sorted(each.name for each in operations if writes and writes.match(each.type))
        self.trains = bool(updates)
        self.name = updates[0] if updates else ""
        self.marks = (UPDATES if writes is _APPLIES else 0) | DIFFERENTIATES
        self.purpose = _purpose(types, bool(inputs))
        self.gpus = sorted({int(n) for each in operations for n in _GPU.findall(each.device)})
        self.input_kind = ("queue" if "Queue" in inputs[0].type else "tf.data") if inputs else None
        self.input_written_at = inputs[0].traceback if inputs else []
        self.batch: List[Any] = []  # Fetched beside the job's own fetches, to be counted.
        self.fixed_samples = 0
        for each in inputs if self.trains else ():
            self._plan_count(graph, each, fed_names)
        self.loss_position = _loss_position(fetches)

    def _plan_count(self, graph: Any, operation: Any, fed: Set[str]) -> None:
        shapes = [(each, each.get_shape()) for each in operation.outputs]
        known = [(each, shape.as_list()) for each, shape in shapes if shape.ndims]
        self.fixed_samples += (known[0][1][0] or 0) if known else 0
        if not graph.is_fetchable(operation) or any(each.name in fed for each, _ in shapes):
            return
        wanted = [each for each, shape in known if is_token_ids(shape, each.dtype.name)][:1]
        if not wanted and known and known[0][1][0] is None:  # Labels or lengths tell the size.
            wanted = [each for each, shape in known if set(shape[1:]) <= {1}][:1]
        self.batch += wanted


class Fetches:
    def __init__(self) -> None:
        self._runs: Any = weakref.WeakKeyDictionary()

    def describe(self, graph: Any, fetches: Any, feed: Any) -> Run:
        flat, fed = flatten(fetches), flatten(list(feed or ()))
        key = tuple(getattr(each, "name", None) or str(each) for each in (*flat, "fed", *fed))
        runs: Dict[Tuple[str, ...], Run] = self._runs.setdefault(graph, {})
        if key not in runs:
            if len(runs) >= MOST_RUNS:
                del runs[list(runs)[-1]]
            runs[key] = Run(graph, flat, fed)
        return runs[key]


def _operation(graph: Any, fetch: Any) -> Any:
    try:
        element = graph.as_graph_element(fetch.values if hasattr(fetch, "indices") else fetch)
    except (TypeError, ValueError, KeyError):
        return None  # The run itself will say what is wrong.
    return getattr(element, "op", element)


def _tensor_names(graph: Any, fed: Any) -> List[str]:
    parts = (fed.indices, fed.values) if hasattr(fed, "indices") else (fed,)
    try:
        return [graph.as_graph_element(each).name for each in parts]
    except (TypeError, ValueError, KeyError):
        return []  # The run itself will say what is wrong.


def _ancestors(roots: List[Any], fed: Set[str]) -> Tuple[List[Any], List[Any]]:
    """Return all that the roots depend on, and those among them that deliver batches.

    What lies behind a fed tensor does not run. To fetch from there could block for ever.
    """
    seen, waiting = set(roots), list(roots)
    while waiting:
        operation = waiting.pop()
        computed = [each.op for each in operation.inputs if each.name not in fed]
        for earlier in computed + list(operation.control_inputs):
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    inputs = [each for each in seen if _INPUTS.match(each.type)]
    return list(seen), sorted(inputs, key=lambda each: str(each.name))


def _purpose(types: Any, takes_input: bool) -> Optional[str]:
    if any(name.startswith("Save") for name in types):
        return "checkpoint"
    if any("Summary" in name for name in types):
        return "logging"
    if any(map(_COMPUTES.search, types)):
        return "evaluation"
    return "input" if takes_input else None


def _loss_position(fetches: List[Any]) -> Optional[int]:
    numbers = [
        position
        for position, each in enumerate(fetches)
        if hasattr(each, "get_shape") and each.dtype.is_floating and each.get_shape().ndims == 0
    ]
    return min(numbers, key=lambda position: "loss" not in fetches[position].name, default=None)
