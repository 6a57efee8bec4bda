"""Says what each event of a TensorFlow or JAX profile is."""

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache

from whyidle.model.columns import ABSENT
from whyidle.model.errors import InputError
from whyidle.model.timeline import (
    MAIN_THREAD,
    DeviceEvents,
    DeviceKind,
    HostEvents,
    HostKind,
    Lines,
    Timeline,
)
from whyidle.readers import kineto_schema
from whyidle.readers.tensorflow.events import Event, Line, Profile

_OPERATION = re.compile(r"[^\s:]+:(_?[A-Z]\w*)")
_FETCHES = re.compile(
    r"(.*:|EagerLocalExecute: )?((MultiDevice)?IteratorGetNext|QueueDequeue|Unstage)"
)
# These only hold other operations, or wait for them.
_HOLDERS = re.compile(
    r"(Stateful)?PartitionedCall|RemoteCall|(Stateless)?(While|If|Case)|_?Xla(Run|Launch)|_(Host)?Recv"
)
_XLA_HOLDERS = re.compile(r"(while|call|conditional)[.\d]*")
_COMPILES = re.compile(r"tf\.function-graph_building|Xla(Compile|PassPipeline)|XLA compil")
_RUNS = re.compile(
    r"Eager\w*Execute|TFE_Py_|SessionRun|FunctionRun|ExecutorState::Process|PjitFunction"
    r"|ThunkExecutor|\w*Executable::|DevicePut|GpuExecutable|Thunks::|XlaModule|__inference_"
)
_WAITS = re.compile(r"np\.asarray\(jax|\w*Buffer::Await|BlockHostUntil|.*block_until_ready")
_GPU_CALL = re.compile(r"(cu|cuda|hip)[A-Z]\w+")
_FEEDING_THREAD = re.compile(r"tf_data_(?!iterator_get_next)")
_PYTHON_OPERATIONS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_REPLICA = re.compile(r"\breplica_(\d{1,3})/")
_ONE_STAGE = r"\w*(Map|Interleave|Filter)\w*"
LATEST_NS = 2**62


def timeline_of(profile: Profile) -> Timeline:
    names: dict[str, int] = {}
    on_host = [line for line in profile.lines if line.gpu is None]
    streams = [
        line for line in profile.lines if line.gpu is not None and line.name.startswith("Stream")
    ]
    launched = {event.correlation for line in streams for event in line.events} - {None}
    private = _has_private_threads(on_host)
    rows = sorted(
        (
            row
            for line in on_host
            for row in _host_rows(line, launched, bool(profile.gpus), private)
        ),
        key=lambda row: (row[0].start_ns, -row[0].end_ns),
    )
    work = sorted(
        ((event, line.gpu, number) for number, line in enumerate(streams) for event in line.events),
        key=lambda row: row[0].start_ns,
    )
    if any(max(abs(row[0].start_ns), abs(row[0].end_ns)) > LATEST_NS for row in (*rows, *work)):
        raise InputError("has times that no profiler would write. Copy it again.")
    launches = {
        row[0].correlation: at for at, row in enumerate(rows) if row[0].correlation in launched
    }

    def number(name: str) -> int:
        return names.setdefault(name, len(names))

    host = HostEvents.from_rows(
        [
            (e.start_ns, e.end_ns, thread, kind, number(e.name), ABSENT, ABSENT)
            for e, kind, thread in rows
        ]
    )
    device = DeviceEvents.from_rows(
        [
            (
                e.start_ns,
                e.end_ns,
                gpu,
                stream,
                _device_kind(e.name),
                number(e.name),
                launches.get(e.correlation, ABSENT),
            )
            for e, gpu, stream in work
        ]
    )
    timeline = Timeline(list(names), [], [], host, device, Lines.from_rows([]), profile.gpus)
    timeline.graph_runtime, timeline.slowest_stage = True, _slowest_stage(on_host)
    return timeline


@cache
def _device_kind(name: str) -> DeviceKind:
    if re.match(r"memcpy|copy(Device|Host)|__amd_rocclr_copy", name, re.IGNORECASE):
        return DeviceKind.COPY
    if re.match(r"memset|__amd_rocclr_fill", name, re.IGNORECASE):
        return DeviceKind.FILL
    return kineto_schema.device_kind("kernel", name) or DeviceKind.KERNEL


@cache
def _host_kind(name: str) -> HostKind | None:
    if _FETCHES.match(name):
        return HostKind.INPUT
    if _COMPILES.match(name):
        return HostKind.COMPILE
    if _GPU_CALL.fullmatch(name):
        return kineto_schema.host_kind("runtime", name, True)
    if _RUNS.match(name):
        return HostKind.RUNTIME
    if operation := _OPERATION.fullmatch(name):
        return HostKind.RUNTIME if _HOLDERS.fullmatch(operation[1]) else HostKind.OPERATOR
    if _WAITS.match(name):
        return HostKind.SYNC
    return HostKind.ANNOTATION if name.startswith("whyidle_clock_") else None


def _has_private_threads(lines: list[Line]) -> bool:
    """Whether tf.data has threads of its own. If not, it computes on the model's."""
    return any(line.name.startswith("tf_data_private") for line in lines)


def _host_rows(
    line: Line, launched: set[int | str | None], has_gpu: bool, private_threads: bool
) -> Iterator[tuple[Event, HostKind, int]]:
    """Each event that matters, its kind, and MAIN_THREAD or else one more than its CPU device."""
    launches_ns = sorted(each.start_ns for each in line.events if each.correlation in launched)
    for event, kind in _kinds(line, launched, has_gpu):
        if line.is_thread and not private_threads and event.name.endswith(_PYTHON_OPERATIONS):
            continue  # A generator's, most likely.
        first = bisect.bisect_left(launches_ns, event.start_ns)
        launches = bisect.bisect(launches_ns, event.end_ns) > first
        on_cpu = not launches if line.is_thread else event.cpu is not None
        if kind == HostKind.OPERATOR and on_cpu:
            replica = _REPLICA.search(event.name) if event.cpu is None else None
            yield event, kind, 1 + (int(replica[1]) if replica else event.cpu or 0)
        else:
            yield event, kind, MAIN_THREAD


def _kinds(
    line: Line, launched: set[int | str | None], has_gpu: bool
) -> Iterator[tuple[Event, HostKind]]:
    if _FEEDING_THREAD.match(line.name):
        return
    # Before 2.2, only the pipeline's last stage shows how long a fetch took.
    fetches = line.name.startswith("tf_data_iterator_get_next")
    fetched_until_ns, eager = -LATEST_NS, None
    for event in sorted(line.events, key=lambda each: (each.start_ns, -each.end_ns)):
        name, kind = event.name, _host_kind(event.name)
        if line.is_thread and event.start_ns < fetched_until_ns:
            continue  # Work that a fetch does itself is the pipeline's.
        if kind == HostKind.INPUT or (fetches and name.startswith("Iterator::")):
            kind, fetched_until_ns = HostKind.INPUT, event.end_ns
        elif event.is_step:
            kind = HostKind.STEP
        elif name.startswith("EagerLocalExecute: "):
            eager = None if "__" in name else name.partition(" ")[2]
        elif name == "EagerKernelExecute" and eager:  # An eager operation has no other event.
            event.name, kind, eager = eager, HostKind.OPERATOR, None
        elif kind is None and event.correlation in launched:
            kind = HostKind.RUNTIME if _device_kind(name) == DeviceKind.COPY else HostKind.LAUNCH
        elif kind is None and event.cpu is not None:  # One of XLA's.
            holds = has_gpu or _XLA_HOLDERS.fullmatch(name)
            kind = HostKind.RUNTIME if holds else HostKind.OPERATOR
        if kind is not None:
            yield event, kind


def _slowest_stage(lines: list[Line]) -> int | None:
    """Among the pipeline's stages that run a function, counted from the consumer."""
    totals_ns: Counter[tuple[str, ...]] = Counter()
    for line in lines:
        for event in line.events:
            if event.name.startswith("Iterator::"):
                path = re.sub(r"\[\d+\]", "", event.name).split("::")
                totals_ns[tuple(path)] += event.end_ns - event.start_ns
    own_ns = Counter(totals_ns)
    for stage, ns in totals_ns.items():
        own_ns[stage[:-1]] -= ns
    # A buffer only waits, and partly for work that the window's edges cut off.
    working = [stage for stage in totals_ns if stage[-1] not in ("Root", "Model", "Prefetch")]
    slowest = max(working, key=own_ns.__getitem__, default=())
    if 10 * own_ns[slowest] < max(own_ns.values(), default=0):
        return None
    functions = [name for name in slowest if re.fullmatch(_ONE_STAGE, name)]
    return len(functions) - 1 if functions and functions[-1] == slowest[-1] else None
