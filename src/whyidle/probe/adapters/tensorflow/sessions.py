"""TensorFlow 1: tells a session's runs apart by what they fetch, and traces a few."""

import ctypes
import os
import re
import sys
import threading
from typing import Any, Dict, List, Optional, Tuple

from ...core.clock import now_ns
from ...core.counting import TokenCounter
from ...core.hooks import RAISED, signed_as
from ...core.patches import lasting
from ...core.readings import Readings
from ...core.steps import Counts
from ...core.training_log import TrainingLog
from ...core.transparent import wraps
from ...core.watch import Watch
from ..graph_runtime import Calls, GraphRuntime
from .fetches import Fetches, Run, flatten
from .runtime import basic_settings


class Sessions(GraphRuntime):
    def __init__(
        self, tf: Any, watch: Watch, readings: Readings, log: TrainingLog, calls: Calls
    ) -> None:
        super().__init__(watch, readings, log)
        self._tf, self._calls = tf, calls
        self._fetches = Fetches()
        self._tokens = TokenCounter()
        self._graph_version = 0
        self._trace: Optional[List[bytes]] = None
        self._trace_level = 0
        self._settings: Dict[str, Any] = {}

    def install(self) -> None:
        session = sys.modules["tensorflow.python.client.session"].BaseSession
        self._protos = sys.modules["tensorflow.core.protobuf.config_pb2"]
        original, hooks, watch = session.run, self._watch.hooks, self._watch

        @wraps(original)
        def run(
            self_: Any,
            fetches: Any,
            feed_dict: Any = None,
            options: Any = None,
            run_metadata: Any = None,
        ) -> Any:
            # Queue runners make thousands of runs to each step's one.
            is_helper = watch.steps.count and threading.get_ident() != watch.spans.thread
            known = None
            if watch.hooks.is_active and not (
                is_helper or watch.spans.depth or self._calls.announced is not None
            ):
                known = hooks.attempt(
                    "session", self._fetches.describe, self_.graph, fetches, feed_dict
                )
            if known is None or not (known.trains or watch.steps.count):
                return original(self_, fetches, feed_dict, options, run_metadata)
            return self._run(original, known, self_, fetches, feed_dict, options, run_metadata)

        lasting.replace(session, "run", signed_as(original, run))

    def _run(
        self,
        original: Any,
        known: Run,
        session: Any,
        fetches: Any,
        feed: Any,
        options: Any,
        metadata: Any,
    ) -> Any:
        watch = self._watch
        # The job may trace a step itself. A monitored session passes options even when it does not.
        is_free = options is None or not (options.trace_level or options.output_partition_graphs)
        if self._trace is not None and is_free and known.trains:
            given, options = options, self._protos.RunOptions()
            metadata = self._protos.RunMetadata()
            if given is not None:
                options.CopyFrom(given)
            options.trace_level = self._trace_level
        extra = known.batch
        token = (now_ns(), watch.spans.claimed_ns)
        self._calls.inside, result = threading.get_ident(), RAISED
        try:
            result = original(
                session, [fetches, extra] if extra else fetches, feed, options, metadata
            )
            return result[0] if extra else result
        finally:
            self._calls.inside = 0
            if result is not RAISED:
                both = result if extra else (result, [])
                watch.hooks.attempt(
                    "session", self._after, known, session, token, both, feed, metadata
                )

    def _after(
        self,
        known: Run,
        session: Any,
        token: Tuple[int, int],
        results: Any,
        feed: Any,
        metadata: Any,
    ) -> None:
        watch = self._watch
        grew = session.graph.version != self._graph_version
        self._graph_version = session.graph.version
        is_new, known.has_run = not known.has_run, True
        if grew or (is_new and known.trains):
            self._calls.claim_compile(self, *token)
        if known.purpose and not known.trains:
            end_ns = now_ns()
            own_ns = end_ns - token[0] - (watch.spans.claimed_ns - token[1])
            if known.purpose == "input":
                watch.steps.input_ns += own_ns
            watch.spans.claim(known.purpose, token[0], end_ns, own_ns, watch.stacks.here())
        if not known.trains:
            return
        if self._trace is not None and metadata is not None:
            self._trace.append(metadata.step_stats.SerializeToString())
        if not watch.steps.count:
            self._meet(session, known)
        watch.hooks.attempt_in_detail("batch", self._note_batch, known, results[1], feed)
        if self._log.is_kept and known.loss_position is not None:
            self._log.keep_loss(flatten(results[0])[known.loss_position])
        self._calls.end_update(self, known.name, known.marks)

    def _note_batch(self, known: Run, fetched: List[Any], feed: Any) -> None:
        self._calls.note_batch(known.name, self._count(known, fetched, feed))

    def _count(self, known: Run, fetched: List[Any], feed: Any) -> Counts:
        total = Counts()
        for each in fetched:  # One for each tower.
            total.add(self._tokens.count_batch(each))
        if not total.samples and feed:
            numpy = sys.modules["numpy"]
            fetched = [
                numpy.asarray(each)
                for each in feed.values()
                if isinstance(each, (list, numpy.ndarray))
            ]
            fetched.sort(key=lambda each: -each.ndim)
            total = self._tokens.count_batch(fetched)
        self._log.keep_batch(fetched)
        return total if total.samples else Counts(known.fixed_samples)

    def _meet(self, session: Any, known: Run) -> None:
        facts = self._settings = basic_settings(self._tf)
        # A graph may name GPUs that are not there, and soft placement then hides that.
        listed = (
            [each.name for each in session.list_devices()]
            if hasattr(session, "list_devices")
            else None
        )
        has_gpu = facts["gpu_build"] and (
            listed is None or any("device:GPU" in n or "/gpu:" in n for n in listed)
        )
        names = ["cuda:%d" % index for index in known.gpus or [0]] if has_gpu else []
        if has_gpu and listed is None and not _mapped("libcudart") and not _mapped("libcuda."):
            names = []
        facts.update(device=(names or ["cpu"])[0], devices=names if len(names) > 1 else [])
        if known.input_kind:
            stack = self._watch.stacks.describe_traceback(known.input_written_at)
            self._readings.facts["input_in_graph"] = True
            facts.update(input_kind=known.input_kind, input_stages_at=[stack])
        levels = self._protos.RunOptions
        self._trace_level = levels.FULL_TRACE if names and _has_cupti() else levels.SOFTWARE_TRACE

    def read_settings(self) -> Dict[str, Any]:
        return self._settings

    def start_profiler(self, folder: str) -> None:
        self._trace = []

    def stop_profiler(self, folder: str, keeps_running: bool) -> None:
        trace, self._trace = self._trace or [], None
        with open(os.path.join(folder, "steps.pb"), "wb") as file:
            file.writelines(trace)  # Joined messages read as one.


def _mapped(library: str) -> List[str]:
    with open("/proc/self/maps") as maps:
        return [line.split()[-1] for line in maps if library in line]


def _has_cupti() -> bool:
    """Whether CUPTI can be loaded. Without it, a full trace aborts early versions."""
    for runtime in _mapped("libcudart.so")[:1]:
        try:
            ctypes.CDLL(
                "libcupti.so." + ".".join(re.findall(r"\d+", runtime.partition(".so")[2])[:2])
            )
            return True
        except OSError:
            pass
    return False
