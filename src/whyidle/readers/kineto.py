"""Reads PyTorch profiler (Kineto) traces."""

import codecs
import math
import re
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
import numpy as np

from whyidle.model.columns import ABSENT, Ints, Mask
from whyidle.model.errors import InputError
from whyidle.model.recording import Process, Recording
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import DeviceEvents, Gpu, HostEvents, HostKind, Lines, Timeline
from whyidle.readers import kineto_stacks
from whyidle.readers.kineto_schema import NO_ARGS, Event, Trace, device_kind, host_kind

K = TypeVar("K", bound=Hashable)

# Past this many microseconds a float no longer holds nanoseconds.
EXACT_FLOAT_US = 2**43
LATEST_US = 4e15
FUNCTION_LINES = "This trace gives the line where each function begins, not the line that ran."
_FRACTIONAL_TIME = re.compile(rb'"ts": ?\d{13,}\.0*[1-9]')
_SHAPE = re.compile(rb"\[(\s*\d{1,18}\s*(?:,\s*\d{1,18}\s*){0,15})\]")
_FIRST_SHAPE = re.compile(rb"\[\s*\[([\d,\s]{0,200})\]")


class _ExactEvent(msgspec.Struct, gc=False):
    ph: str = ""
    ts: Decimal = Decimal(0)


class _ExactTrace(msgspec.Struct):
    traceEvents: list[_ExactEvent]


def looks_like(content: bytes) -> bool:
    # A log's line or a shell's prompt may begin with a bracket too.
    return (
        re.match(rb"\s*(\{|\[\s*([{\]]|$))", content[:4096].removeprefix(codecs.BOM_UTF8))
        is not None
    )


def read(content: bytes, stacks: Stacks) -> Recording:
    content = content.removeprefix(codecs.BOM_UTF8)
    trace = _decode(content)
    table = _EventTable(trace, content)
    if not (table.is_host.any() or table.is_device.any()):
        raise InputError(
            "holds no PyTorch operators, runtime calls or kernels. Give a trace that "
            "torch.profiler wrote while the job was training."
        )
    gpus = [
        Gpu(each.id, each.name, (major, each.computeMinor or each.minor) if major else None)
        for each in trace.deviceProperties or trace.computeProperties
        for major in [each.computeMajor or each.major]
    ]
    out_of_memory = sum(event.name == "[OutOfMemory]" for event in trace.traceEvents)
    first_rank = trace.distributedInfo.rank if trace.distributedInfo else 0
    processes: list[Process] = []
    for number, (hosts, devices) in enumerate(table.split_by_process()):
        timeline = table.timeline(hosts, devices, gpus, stacks)
        timeline.out_of_memory_events = out_of_memory
        stated = (table.events[int((hosts | devices).argmax())].args or NO_ARGS).rank
        processes.append(Process(stated if type(stated) is int else first_rank + number, timeline))
    notes = [FUNCTION_LINES] if table.is_call.any() else []
    return Recording(stacks, sorted(processes, key=lambda process: process.rank), notes=notes)


def _decode(content: bytes) -> Trace:
    decoded = decode_json(content, Trace | list[Event])
    return decoded if isinstance(decoded, Trace) else Trace(decoded)


def decode_json(content: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"is JSON, but not a profiler's trace ({error}).") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise InputError(
                "ends in the middle of the trace. Copy it again, or let the export finish."
            ) from error
        raise InputError(f"is not valid JSON ({error}). Export the trace again.") from error


def _number(keys: Iterable[K], count: int) -> tuple[Ints, list[K]]:
    """Each key's index among the distinct keys, and those keys."""
    numbers: dict[K, int] = {}
    column = np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64, count)
    return column, list(numbers)


def _times_ns(events: list[Event], content: bytes) -> tuple[Ints, Ints]:
    start_us = np.fromiter((event.ts for event in events), np.float64, len(events))
    length_us = np.fromiter((event.dur for event in events), np.float64, len(events))
    if not (np.abs(start_us) + np.abs(length_us) < LATEST_US).all():
        raise InputError("has times that are not microseconds, so PyTorch did not write it.")
    whole_us = np.floor(start_us)
    if (start_us > EXACT_FLOAT_US).any() and _FRACTIONAL_TIME.search(content):
        exact = msgspec.json.decode(content, type=_ExactTrace | list[_ExactEvent])
        rows = exact.traceEvents if isinstance(exact, _ExactTrace) else exact
        start_ns = np.array([int(row.ts * 1000) for row in rows if row.ph == "X"], dtype=np.int64)
    else:
        fraction_ns = np.rint((start_us - whole_us) * 1000).astype(np.int64)
        start_ns = whole_us.astype(np.int64) * 1000 + fraction_ns
    return start_ns, start_ns + np.rint(np.maximum(length_us, 0) * 1000).astype(np.int64)


class _EventTable:
    """The complete events of a file, as columns."""

    def __init__(self, trace: Trace, content: bytes) -> None:
        self.events = events = [event for event in trace.traceEvents if event.ph == "X"]
        count = len(events)
        start_ns, end_ns = _times_ns(events, content)
        base_ns = trace.baseTimeNanoseconds if 0 < trace.baseTimeNanoseconds < 2**62 else 0
        self.start_ns, self.end_ns = start_ns + base_ns, end_ns + base_ns
        self.name, labels = _number(((event.cat, event.name) for event in events), count)
        self.names = [name for _, name in labels]
        labels = [(category.lower(), name) for category, name in labels]
        apart = any(category == "user_annotation" for category, _ in labels)

        def per_event(values: Iterable[int | None]) -> Ints:
            known = [ABSENT if value is None else value for value in values]
            return np.array(known, dtype=np.int64)[self.name]

        self.host_kind = per_event(host_kind(category, name, apart) for category, name in labels)
        self.device_kind = per_event(device_kind(category, name) for category, name in labels)
        self.is_call = per_event(category == "python_function" for category, _ in labels) == 1
        self.is_host = self.host_kind != ABSENT
        # CUPTI leaves a kernel's times at zero when it failed to take them.
        self.is_device = (self.device_kind != ABSENT) & ((start_ns > 0) | (end_ns > start_ns))
        self.thread, threads = _number(((event.pid, str(event.tid)) for event in events), count)
        self.pid = _number((pid for pid, _ in threads), len(threads))[0][self.thread]
        self.correlation, keys = _number(
            ((event.args or NO_ARGS).correlation for event in events), count
        )
        if None in keys:
            self.correlation[self.correlation == keys.index(None)] = ABSENT

    def _launches(self, hosts: Ints, devices: Ints) -> Ints:
        """For each device event, the position in `hosts` of the call that launched it."""
        launch_of = np.full(len(self.events) + 1, ABSENT)
        # A driver call may repeat its runtime call's id. The outer one is written last.
        launch_of[self.correlation[hosts[::-1]]] = np.arange(len(hosts))[::-1]
        launch_of[ABSENT] = ABSENT
        return launch_of[self.correlation[devices]]

    def split_by_process(self) -> list[tuple[Mask, Mask]]:
        """Host rows and device rows. A device goes with the process that launched most on it."""
        pids = np.unique(self.pid[self.is_host])
        if len(pids) <= 1:
            return [(self.is_host, self.is_device)]
        hosts, owner = np.flatnonzero(self.is_host), np.full(len(self.events), ABSENT)
        for device_pid in np.unique(self.pid[self.is_device]):
            rows = np.flatnonzero(self.is_device & (self.pid == device_pid))
            launches = self._launches(hosts, rows)
            launchers = self.pid[hosts[launches[launches != ABSENT]]]
            owner[rows] = np.bincount(launchers).argmax() if len(launchers) else pids[0]
        if self.is_device.any():
            pids = np.unique(owner[self.is_device])
        return [(self.is_host & (self.pid == pid), owner == pid) for pid in pids]

    def _in_order(self, mask: Mask) -> Ints:
        rows = np.flatnonzero(mask)
        return rows[np.lexsort((-self.end_ns[rows], self.start_ns[rows]))]

    def _main_thread(self, hosts: Ints) -> int:
        kind, thread = self.host_kind[hosts], self.thread[hosts]
        forward = np.array(["ackward" not in name for name in self.names])[self.name[hosts]]
        markers = np.isin(kind, (HostKind.STEP, HostKind.OPTIMIZER))
        if markers.any():
            return int(np.bincount(thread[markers]).argmax())
        # Autograd's thread may run more operators than the one that drives the loop.
        others = ~np.isin(thread, thread[~forward])
        for chosen in (others & (kind == HostKind.OPERATOR), kind == HostKind.OPERATOR):
            if chosen.sum() > 0.05 * (kind == HostKind.OPERATOR).sum():
                return int(np.bincount(thread[chosen]).argmax())
        return int(thread[0]) if len(thread) else ABSENT

    def timeline(self, is_host: Mask, is_device: Mask, gpus: list[Gpu], stacks: Stacks) -> Timeline:
        hosts, devices = self._in_order(is_host), self._in_order(is_device)
        main = self._main_thread(hosts)
        shape, shapes, elements = self._shapes(hosts)
        host = HostEvents(
            self.start_ns[hosts],
            self.end_ns[hosts],
            np.where(self.thread[hosts] == main, 0, self.thread[hosts] + 1),
            self.host_kind[hosts],
            self.name[hosts],
            shape,
            np.array(
                [(self.events[row].args or NO_ARGS).sequence for row in hosts.tolist()], np.int64
            ),
        )
        on_device = [self.events[row] for row in devices.tolist()]
        index, indices = _number(map(_device_of, on_device), len(devices))
        numbered = [int(each) if _is_index(each) else 1000 + n for n, each in enumerate(indices)]
        device = DeviceEvents(
            self.start_ns[devices],
            self.end_ns[devices],
            np.array(numbered, dtype=np.int64)[index],
            self.thread[devices],
            self.device_kind[devices],
            self.name[devices],
            self._launches(hosts, devices),
        )
        lines = self._lines(hosts, main, stacks)
        return Timeline(self.names, shapes, elements, host, device, lines, gpus)

    def _shapes(self, hosts: Ints) -> tuple[Ints, list[list[int]], list[int]]:
        texts = (bytes((self.events[row].args or NO_ARGS).dims) for row in hosts.tolist())
        text, distinct = _number(texts, len(hosts))
        matches = [_FIRST_SHAPE.match(each) for each in distinct]
        shapes = [[int(size) for size in re.findall(rb"\d+", m[1])] if m else [] for m in matches]
        known = np.array([match is not None for match in matches], dtype=bool)
        elements = [
            min(sum(math.prod(map(int, m.split(b","))) for m in _SHAPE.findall(each)), 2**62)
            for each in distinct
        ]
        return np.where(known[text], text, ABSENT), shapes, elements

    def _lines(self, hosts: Ints, main: int, stacks: Stacks) -> Lines:
        calls = self._in_order(self.is_call & (self.thread == main))
        if len(calls):
            names = [self.names[name] for name in self.name[calls].tolist()]
            return kineto_stacks.from_calls(self.start_ns[calls], self.end_ns[calls], names, stacks)
        own = hosts[self.thread[hosts] == main]
        texts = [(self.events[row].args or NO_ARGS).call_stack for row in own.tolist()]
        has_stack = np.array([bool(text) for text in texts], dtype=bool)
        return kineto_stacks.from_operators(
            self.start_ns[own][has_stack], [text for text in texts if text], stacks
        )


def _device_of(event: Event) -> str:
    device = (event.args or NO_ARGS).device
    return str(event.pid if device is None else device)


def _is_index(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10
