"""A live run's profiled steps as a Chrome trace, which also holds the whole recording.

Those few steps are slowed by the profiler and miss rare stalls, so `explain` reads the recording.
"""

import base64
import binascii
import gzip
import io
from collections.abc import Iterator
from typing import Any

import msgspec

from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT
from whyidle.model.encoding import to_json
from whyidle.model.errors import InputError
from whyidle.model.recording import Process, Recording
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import DeviceKind, HostKind, Timeline
from whyidle.readers import storage
from whyidle.readers.source import Source

OPENING = b'{"whyidleRecording":"'
GPU_PIDS = 10**6
RUNTIME_KINDS = range(HostKind.RUNTIME, HostKind.ALLOCATION + 1)
DEVICE_CATEGORIES = {DeviceKind.COPY: "gpu_memcpy", DeviceKind.FILL: "gpu_memset"}
Event = dict[str, Any]


def looks_like(head: bytes) -> bool:
    return head.startswith(OPENING)


def read(source: Source, _stacks: Stacks) -> Recording:
    try:
        return storage.load(base64.b64decode(source.whole()[len(OPENING) :].partition(b'"')[0]))
    except binascii.Error as error:
        raise InputError("is a cut or damaged trace. Copy it again.") from error


def encode(recording: Recording, compressed: bool) -> bytes:
    stored = io.BytesIO()
    storage.write(recording, stored)
    events = [
        each for process in recording.processes for each in _events(process, recording.stacks)
    ]
    text = b'%b%b","traceEvents":%b}' % (
        OPENING,
        base64.b64encode(stored.getvalue()),
        to_json(events),
    )
    return gzip.compress(text) if compressed else text


def _events(process: Process, stacks: Stacks) -> Iterator[Event]:
    timeline, pid, run = process.timeline, process.rank + 1, process.run
    if timeline is None or run is None or not len(timeline.host):
        return
    host, names = timeline.host, timeline.names
    from_ns, to_ns = int(host.start_ns.min()), int(host.end_ns.max())
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {process.rank}"}}
    launches = set(timeline.device.launch.tolist())
    for row, (start, end, thread, kind, name, *_) in enumerate(_rows(host)):
        category = "cpu_op" if kind == HostKind.OPERATOR else "user_annotation"
        category = "cuda_runtime" if kind in RUNTIME_KINDS else category
        arguments = {"correlation": row} if row in launches else {}
        yield _event(category, names[name], pid, thread, start, end, rank=process.rank, **arguments)
    for start, end, device, stream, kind, name, launch in _rows(timeline.device):
        gpu, category = GPU_PIDS * pid + device, DEVICE_CATEGORIES.get(kind, "kernel")
        facts = {"device": device, "correlation": launch, "rank": process.rank}
        yield _event(category, names[name], gpu, stream, start, end, **facts)
        if launch != ABSENT:
            flow = {"cat": "ac2g", "name": "ac2g", "id": GPU_PIDS * 100 * pid + launch}
            begins = {
                "pid": pid,
                "tid": int(host.thread[launch]),
                "ts": host.start_ns[launch] / 1e3,
            }
            yield flow | begins | {"ph": "s", "ts": float(begins["ts"])}
            yield flow | {"ph": "f", "bp": "e", "pid": gpu, "tid": stream, "ts": start / 1e3}
    for device in set(timeline.device.device.tolist()):
        title = {"name": f"rank {process.rank}, cuda:{device}"}
        yield {"ph": "M", "name": "process_name", "pid": GPU_PIDS * pid + device, "args": title}
    lanes = {
        "steps": [(f"step {n}", *row[:2]) for n, row in enumerate(_rows(run.steps), 1)],
        "timed by hooks": [(Cause(row[0]).label, *row[1:3]) for row in _rows(run.spans)],
        **_traced_lanes(timeline, stacks),
    }
    for thread, (title_of_lane, pieces) in enumerate(lanes.items(), int(host.thread.max()) + 1):
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": pid,
            "tid": thread,
            "args": {"name": title_of_lane},
        }
        for text, start, end in pieces:
            if text and end > from_ns and start < to_ns:
                yield _event("whyidle", text, pid, thread, max(start, from_ns), min(end, to_ns))


def _traced_lanes(timeline: Timeline, stacks: Stacks) -> dict[str, list[tuple[str, int, int]]]:
    def line(stack: int) -> str:
        frame = None if stack == ABSENT else stacks.leaf(stack)
        return f"{frame.file.rpartition('/')[2]}:{frame.line} {frame.code or ''}" if frame else ""

    def lane(names: list[str], edges_ns: list[int]) -> list[tuple[str, int, int]]:
        return list(zip(names, edges_ns, edges_ns[1:], strict=False))

    lanes = {
        "lines": lane(
            list(map(line, timeline.lines.stack.tolist())), timeline.lines.start_ns.tolist()
        )
    }
    if modules := timeline.modules:
        names = ["" if each == ABSENT else modules.names[each] for each in modules.running.tolist()]
        lanes["modules"] = lane(names, modules.start_ns.tolist())
    return lanes


def _rows(table: msgspec.Struct) -> Iterator[tuple[Any, ...]]:
    return zip(*(each.tolist() for each in msgspec.structs.astuple(table)), strict=True)


def _event(
    category: str, name: str, pid: int, thread: int, start_ns: int, end_ns: int, **args: int
) -> Event:
    place = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread}
    return place | {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3, "args": args}
