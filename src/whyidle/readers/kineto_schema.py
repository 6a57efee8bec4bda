"""The JSON that the PyTorch profiler has written since 2021, and what its names mean."""

import re
from typing import Annotated

import msgspec

from whyidle.model.timeline import DeviceKind, HostKind

NO_DIMS = msgspec.Raw()


class Args(msgspec.Struct, gc=False):
    correlation: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)] | None = None
    device: int | str | None = None
    stream: int | str | None = None
    rank: int | str | None = None  # Added by tools that merge ranks into one file.
    dims: msgspec.Raw = msgspec.field(default=NO_DIMS, name="Input Dims")
    sequence: Annotated[int, msgspec.Meta(ge=-1, le=2**62)] = msgspec.field(
        default=-1, name="Sequence number"
    )
    call_stack: str = msgspec.field(default="", name="Call stack")


NO_ARGS = Args()


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Args | None = None


class GpuProperties(msgspec.Struct):
    id: int
    name: str | None = None
    computeMajor: int | None = None
    computeMinor: int = 0
    major: int | None = None
    minor: int = 0


class Distributed(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=-1, le=2**20)] = 0
    world_size: Annotated[int, msgspec.Meta(ge=-1, le=2**20)] | None = None


class Trace(msgspec.Struct):
    traceEvents: list[Event]
    baseTimeNanoseconds: int = 0
    deviceProperties: list[GpuProperties] = []
    computeProperties: list[GpuProperties] = []
    distributedInfo: Distributed | None = None


DEVICE_CATEGORIES = {
    "kernel": DeviceKind.KERNEL,
    "memcpy": DeviceKind.COPY,
    "gpu_memcpy": DeviceKind.COPY,
    "memset": DeviceKind.FILL,
    "gpu_memset": DeviceKind.FILL,
}
RUNTIME_CATEGORIES = {"runtime", "cuda_runtime", "cuda_driver"}
OPERATOR_CATEGORIES = {"operator", "cpu_op"}

_RUNTIME_NAMES = [
    (re.compile("GraphLaunch"), HostKind.GRAPH_LAUNCH),
    (re.compile(r"Launch\w*Kernel"), HostKind.LAUNCH),
    (re.compile("Memcpy"), HostKind.COPY),
    (re.compile("Synchronize"), HostKind.SYNC),
    (
        re.compile(r"Malloc|Free|HostAlloc|Mem(Alloc|Create|Map|Unmap|Release|SetAccess)"),
        HostKind.ALLOCATION,
    ),
]
_MARKER_NAMES = [
    (re.compile(r"ProfilerStep#\d+$"), HostKind.STEP),
    (re.compile(r"Optimizer\.step#"), HostKind.OPTIMIZER),
    (re.compile(r"enumerate\(DataLoader\)|enumerate\(DataPipe\)"), HostKind.INPUT),
    (re.compile(r".*\(dynamo_timed\)$|entire_frame_compile"), HostKind.COMPILE),
    (re.compile("gloo:"), HostKind.COLLECTIVE),
]
# NCCL and its kin; DeepEP; NVSHMEM; and the collectives of vLLM, TensorRT-LLM and torch itself.
_COLLECTIVE_KERNEL = re.compile(
    r"[nr]ccl|mscclKernel|dpsk::ep::|deep_ep::|(nv|roc)shmem|cross_device_reduce|userbuffers_"
    r"|^[^<]{0,200}(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)",
    re.IGNORECASE,
)


def device_kind(category: str, name: str) -> DeviceKind | None:
    kind = DEVICE_CATEGORIES.get(category)
    if kind is DeviceKind.KERNEL and _COLLECTIVE_KERNEL.search(name):
        return DeviceKind.COLLECTIVE
    return kind


def host_kind(category: str, name: str, annotations_apart: bool) -> HostKind | None:
    """Old traces file annotations under operators, and only the name tells them apart."""
    if category in RUNTIME_CATEGORIES:
        kinds = (kind for pattern, kind in _RUNTIME_NAMES if pattern.search(name))
        return next(kinds, HostKind.RUNTIME)
    if category not in OPERATOR_CATEGORIES and category != "user_annotation":
        return None
    for pattern, kind in _MARKER_NAMES:
        if pattern.match(name):
            return kind
    if category != "user_annotation" and (annotations_apart or "::" in name or "Backward" in name):
        return HostKind.OPERATOR
    return HostKind.ANNOTATION
