"""Turns a file's events, in the PyTorch profiler's terms, into one timeline for each process."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np

from whyidle.model.columns import ABSENT, Ints, Mask, Table
from whyidle.model.recording import Process
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import DeviceEvents, Gpu, HostEvents, HostKind, Lines, Timeline
from whyidle.readers import kineto_stacks
from whyidle.readers.kineto_schema import device_kind, host_kind

K = TypeVar("K", bound=Hashable)
Id = int | str

_SHAPE = re.compile(rb"\[(\s*\d{1,18}\s*(?:,\s*\d{1,18}\s*){0,15})\]")
_FIRST_SHAPE = re.compile(rb"\[\s*\[([\d,\s]{0,400})\]")


class Distinct(Generic[K]):
    """Numbers keys in the order in which they first come."""

    def __init__(self) -> None:
        self._numbers: defaultdict[K, int] = defaultdict(itertools.count().__next__)

    def number(self, keys: Iterable[K]) -> Ints:
        return np.fromiter(map(self._numbers.__getitem__, keys), np.int64)

    @property
    def keys(self) -> list[K]:
        return list(self._numbers)


class Numbering:
    def __init__(self) -> None:
        self.labels: Distinct[tuple[str, str]] = Distinct()  # Category and name.
        self.threads: Distinct[tuple[Id, Id]] = Distinct()  # Process and thread.
        self.places: Distinct[tuple[Id | None, Id | None, str]] = Distinct()  # Device, rank, stack.
        self.dims: Distinct[bytes] = Distinct()


class Rows(Table):
    start_ns: Ints
    end_ns: Ints
    label: Ints  # This and the next three are a Numbering's.
    thread: Ints
    place: Ints
    dims: Ints
    correlation: Ints
    sequence: Ints

    @classmethod
    def joined(cls, parts: list["Rows"]) -> "Rows":
        return cls(
            *(np.concatenate([getattr(p, name) for p in parts]) for name in cls.__struct_fields__)
        )


class EventTable:
    def __init__(self, rows: Rows, numbering: Numbering, zero_ns: int = 0) -> None:
        self._rows = rows
        self._names = [name for _, name in numbering.labels.keys]
        self._places = numbering.places.keys
        self._shapes, self._elements, self._has_shape = _shapes(numbering.dims.keys)
        self._input_shapes = [
            [list(map(int, each.split(b","))) for each in _SHAPE.findall(text[:400])[:3]]
            for text in numbering.dims.keys
        ]
        labels = [(category.lower(), name) for category, name in numbering.labels.keys]
        apart = any(category == "user_annotation" for category, _ in labels)

        def per_event(values: Iterable[int | None]) -> Ints:
            known = [ABSENT if value is None else value for value in values]
            return np.array(known, dtype=np.int8)[rows.label]  # type: ignore[return-value]

        self._host_kind = per_event(host_kind(category, name, apart) for category, name in labels)
        self._device_kind = per_event(device_kind(category, name) for category, name in labels)
        self.is_call = per_event(category == "python_function" for category, _ in labels) == 1
        self._is_host = self._host_kind != ABSENT
        # CUPTI leaves a kernel's times at zero when it failed to take them.
        timed = (rows.start_ns > zero_ns) | (rows.end_ns > rows.start_ns)
        self._is_device = (self._device_kind != ABSENT) & timed
        self.is_empty = not (self._is_host.any() or self._is_device.any())
        threads = numbering.threads.keys
        self._pids = [pid for pid, _ in threads]
        self._pid = Distinct[Id]().number(self._pids)[rows.thread]
        # A file may write one thread's id both as a number and as text.
        self._thread = Distinct[tuple[Id, str]]().number((p, str(t)) for p, t in threads)[
            rows.thread
        ]

    def processes(self, first_rank: int, gpus: list[Gpu], stacks: Stacks) -> list[Process]:
        processes = []
        for number, (hosts, devices) in enumerate(self._split_by_process()):
            stated = self._places[self._rows.place[int((hosts | devices).argmax())]][1]
            rank = stated if type(stated) is int else first_rank + number
            processes.append(Process(rank, self._timeline(hosts, devices, gpus, stacks)))
        return sorted(processes, key=lambda process: process.rank)

    def _launches(self, hosts: Ints, devices: Ints) -> Ints:
        """For each device event, the position in `hosts` of the call that launched it."""
        calls, wanted = self._rows.correlation[hosts], self._rows.correlation[devices]
        # A driver call may repeat its runtime call's id. The outer one comes first.
        known, first = np.unique(np.append(calls, ABSENT), return_index=True)
        at = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        return np.where((known[at] == wanted) & (wanted != ABSENT), first[at], ABSENT)

    def _split_by_process(self) -> list[tuple[Mask, Mask]]:
        """Host rows and device rows. A device goes with the process that launched most on it."""
        pids = np.flatnonzero(np.bincount(self._pid[self._is_host]))
        if len(pids) <= 1:
            return [(self._is_host, self._is_device)]
        launching = np.flatnonzero(self._is_host & (self._rows.correlation != ABSENT))
        owner = np.full(len(self._rows), ABSENT)
        for device_pid in np.unique(self._pid[self._is_device]):
            rows = np.flatnonzero(self._is_device & (self._pid == device_pid))
            # Each process numbers its own calls, so a rank that the events state must agree too.
            ranks = Distinct[Id | None]().number(rank for _, rank, _ in self._places)[
                self._rows.place
            ]
            same = launching[ranks[launching] == ranks[rows[0]]]
            hosts = same if len(same) else launching
            launches = self._launches(hosts, rows)
            launchers = self._pid[hosts[launches[launches != ABSENT]]]
            owner[rows] = np.bincount(launchers).argmax() if len(launchers) else pids[0]
        if self._is_device.any():
            pids = np.unique(owner[self._is_device])
        return [(self._is_host & (self._pid == pid), owner == pid) for pid in pids]

    def _in_order(self, mask: Mask) -> Ints:
        rows = np.flatnonzero(mask)
        return rows[np.lexsort((-self._rows.end_ns[rows], self._rows.start_ns[rows]))]

    def _main_thread(self, hosts: Ints) -> int:
        kind, thread = self._host_kind[hosts], self._thread[hosts]
        markers = np.isin(kind, (HostKind.STEP, HostKind.OPTIMIZER))
        if markers.any():
            return int(np.bincount(thread[markers]).argmax())
        # Autograd's thread may run more operators than the one that drives the loop.
        forward = np.array(["ackward" not in name for name in self._names])[self._rows.label[hosts]]
        others = ~np.isin(thread, thread[~forward])
        for chosen in (others & (kind == HostKind.OPERATOR), kind == HostKind.OPERATOR):
            if chosen.sum() > 0.05 * (kind == HostKind.OPERATOR).sum():
                return int(np.bincount(thread[chosen]).argmax())
        return int(np.bincount(thread).argmax()) if len(thread) else ABSENT

    def _timeline(
        self, is_host: Mask, is_device: Mask, gpus: list[Gpu], stacks: Stacks
    ) -> Timeline:
        rows, hosts, devices = self._rows, self._in_order(is_host), self._in_order(is_device)
        main, dims = self._main_thread(hosts), rows.dims[hosts]
        host = HostEvents(
            rows.start_ns[hosts],
            rows.end_ns[hosts],
            np.where(self._thread[hosts] == main, 0, self._thread[hosts] + 1),
            self._host_kind[hosts].astype(np.int64),
            rows.label[hosts],
            np.where(self._has_shape[dims], dims, ABSENT),
            rows.sequence[hosts],
        )
        device = DeviceEvents(
            rows.start_ns[devices],
            rows.end_ns[devices],
            self._device_numbers(devices),
            self._thread[devices],
            self._device_kind[devices].astype(np.int64),
            rows.label[devices],
            self._launches(hosts, devices),
        )
        lines = self._lines(hosts, main, stacks)
        timeline = Timeline(self._names, self._shapes, self._elements, host, device, lines, gpus)
        timeline.input_shapes = self._input_shapes
        return timeline

    def _device_numbers(self, devices: Ints) -> Ints:
        keys = self._rows.place[devices] * len(self._pids) + self._rows.thread[devices]
        distinct, index = np.unique(keys, return_inverse=True)
        pairs = (divmod(key, len(self._pids)) for key in distinct.tolist())
        stated = [(self._places[place][0], self._pids[thread]) for place, thread in pairs]
        names = [str(pid if device is None else device) for device, pid in stated]
        numbers = [int(name) if _is_index(name) else 1000 + names.index(name) for name in names]
        return np.array(numbers, dtype=np.int64)[index]

    def _lines(self, hosts: Ints, main: int, stacks: Stacks) -> Lines:
        rows, calls = self._rows, self._in_order(self.is_call & (self._thread == main))
        if len(calls):
            names = [self._names[name] for name in rows.label[calls].tolist()]
            return kineto_stacks.from_calls(rows.start_ns[calls], rows.end_ns[calls], names, stacks)
        has_stack = np.array([bool(text) for _, _, text in self._places], dtype=bool)
        own = hosts[(self._thread[hosts] == main) & has_stack[rows.place[hosts]]]
        texts = [self._places[place][2] for place in rows.place[own].tolist()]
        return kineto_stacks.from_operators(rows.start_ns[own], texts, stacks)


def _shapes(texts: list[bytes]) -> tuple[list[list[int]], list[int], Mask]:
    """For each list of inputs: the first one's shape, the elements of all, and if it has one."""
    matches = [_FIRST_SHAPE.match(each) for each in texts]
    shapes = [[int(size) for size in re.findall(rb"\d{1,18}", m[1])] if m else [] for m in matches]
    elements = [
        min(sum(math.prod(map(int, m.split(b","))) for m in _SHAPE.findall(each)), 2**62)
        for each in texts
    ]
    return shapes, elements, np.array([match is not None for match in matches], dtype=bool)


def _is_index(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10
