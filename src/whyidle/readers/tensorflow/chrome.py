"""The JSON forms: TensorFlow 2's and JAX's trace.json.gz, and TensorFlow 1's timelines."""

import codecs
import re
from decimal import Decimal

import msgspec

from whyidle.model.errors import InputError
from whyidle.model.timeline import Gpu
from whyidle.readers import json_pieces
from whyidle.readers.tensorflow import sessions
from whyidle.readers.tensorflow.events import Event, Line, Profile
from whyidle.readers.tensorflow.protos import GPU_PLANE

LATEST_US = 4 * 10**15
# Only these frameworks name a process after a device, and they name the processes first.
_PROCESS = re.compile(rb'"name": ?"[^"]{0,200}/(host:CPU|device:[CG]PU:\d|[cg]pu:\d[^"]* Compute")')
BYTES_SEARCHED = 2**16


class _Args(msgspec.Struct, gc=False):
    name: str = ""
    op: str = ""
    long_name: str = ""
    early_long_name: str = msgspec.field(default="", name="long name")
    correlation_id: int | str | None = None
    hlo_op: str | None = None
    device_ordinal: int = 0
    step_num: int | str | None = None


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Decimal = Decimal(0)
    dur: Decimal = Decimal(0)
    args: _Args = msgspec.field(default_factory=_Args)


class _Trace(msgspec.Struct):
    traceEvents: list[_Event]


def looks_like(content: bytes) -> bool:
    return json_pieces.looks_like(content) and _PROCESS.search(content[:BYTES_SEARCHED]) is not None


def read(content: bytes) -> Profile:
    decoded = json_pieces.decode(content.removeprefix(codecs.BOM_UTF8), _Trace | list[_Event])
    events = decoded.traceEvents if isinstance(decoded, _Trace) else decoded
    processes = {each.pid: each.args.name for each in events if each.name == "process_name"}
    threads = {
        (each.pid, each.tid): each.args.name for each in events if each.name == "thread_name"
    }
    complete = [each for each in events if each.ph == "X" and each.pid in processes]
    if any(name.endswith(" Compute") for name in processes.values()):
        return sessions.profile_of(
            [
                sessions.Node(
                    processes[each.pid], each.args.name, each.args.op or each.name, *_times_ns(each)
                )
                for each in complete
            ]
        )
    gpus = {
        pid: int(match[1]) for pid, name in processes.items() if (match := GPU_PLANE.search(name))
    }
    lines: dict[tuple[int | str, int | str], Line] = {}
    for each in complete:
        key, args = (each.pid, each.tid), each.args
        if each.pid in gpus or "/host:" in processes[each.pid]:
            if key not in lines:
                lines[key] = Line(threads.get(key, ""), gpus.get(each.pid))
            name = each.name if args.hlo_op else args.long_name or args.early_long_name or each.name
            cpu = None if args.hlo_op is None else args.device_ordinal
            is_step = args.step_num is not None
            lines[key].events.append(
                Event(name, *_times_ns(each), args.correlation_id, cpu, is_step)
            )
    return Profile(list(lines.values()), [Gpu(index) for index in gpus.values()])


def _times_ns(event: _Event) -> tuple[int, int]:
    if not all(
        each.is_finite() and -LATEST_US < each < LATEST_US for each in (event.ts, event.dur)
    ):
        raise InputError("has times that are not microseconds, so no profiler wrote it.")
    return round(event.ts * 1000), round((event.ts + max(event.dur, Decimal(0))) * 1000)
