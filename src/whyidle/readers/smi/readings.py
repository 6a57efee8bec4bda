"""Gathers readings by GPU, whichever form of text they came in."""

import re
from collections.abc import Hashable

import numpy as np

from whyidle.model.columns import ABSENT, Ints
from whyidle.model.sensors import ClockEvent, GpuProcess, GpuSamples, GpuSensors

_NUMBER = re.compile(r"\s*(\d{1,12}(?:[.,]\d+)?)\s*(%|MiB|MB|W|C|MHz)?\s*")
# By how the names of their XML elements and CSV columns end.
_EVENTS = {
    "gpu_idle": ClockEvent.IDLE,
    "sw_power_cap": ClockEvent.POWER_CAP,
    "hw_slowdown": ClockEvent.HARDWARE_SLOWDOWN,
    "sw_thermal_slowdown": ClockEvent.SOFTWARE_THERMAL,
    "hw_thermal_slowdown": ClockEvent.HARDWARE_THERMAL,
    "hw_power_brake_slowdown": ClockEvent.POWER_BRAKE,
}


def whole(text: str | None) -> int | None:
    """None for N/A, ERR! and whatever else stands where a number would."""
    match = _NUMBER.fullmatch(text or "")
    return round(float(match[1].replace(",", "."))) if match else None


def clock_events(states: dict[str, str]) -> int | None:
    known = {
        event: state.strip() == "Active"
        for name, state in states.items()
        for ending, event in _EVENTS.items()
        if name.endswith(ending) and state.strip() in ("Active", "Not Active")
    }
    return sum(event for event, active in known.items() if active) if known else None


class Readings:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._gpus: dict[Hashable, GpuSensors] = {}
        self._rows: dict[int, list[list[int]]] = {}
        self._blocks: dict[int, list[tuple[int, dict[str, Ints]]]] = {}
        self._processes: dict[tuple[int, int], GpuProcess] = {}

    def gpu(self, key: Hashable) -> GpuSensors:
        """A key that is no index, such as a UUID, gets the next one."""
        if key not in self._gpus:
            index = key if isinstance(key, int) else len(self._gpus)
            self._gpus[key] = GpuSensors(index, GpuSamples.from_rows([]))
        return self._gpus[key]

    def add(self, gpu: GpuSensors, **values: int | None) -> None:
        rows = self._rows.setdefault(gpu.index, [])
        values["at_ns"] = len(rows)
        row = map(values.get, GpuSamples.__struct_fields__)
        rows.append([ABSENT if value is None else value for value in row])

    def add_many(self, gpu: GpuSensors, count: int, columns: dict[str, Ints]) -> None:
        self._blocks.setdefault(gpu.index, []).append((count, columns))

    def add_process(
        self, gpu: GpuSensors, pid: int, kind: str, name: str | None, memory_mib: int | None
    ) -> None:
        now = max(len(self._rows.get(gpu.index, ())) - 1, 0)
        process = self._processes.get((gpu.index, pid))
        if process is None:
            # C+G is how Windows lists every window. A Python is there to compute all the same.
            computes = kind in ("C", "M+C") or (kind == "C+G" and "python" in (name or "").lower())
            process = self._processes[gpu.index, pid] = GpuProcess(pid, now, now, name)
            process.computes = computes
            gpu.processes = gpu.processes or []
            gpu.processes.append(process)
        process.last_ns, process.memory_mib = now, memory_mib

    def finish(self) -> list[GpuSensors]:
        for gpu in self._gpus.values():
            blocks = self._blocks.pop(gpu.index, None)
            rows = self._rows.get(gpu.index, [])
            gpu.samples = _joined(blocks) if blocks else GpuSamples.from_rows(rows)
            percent = gpu.samples.utilization_percent
            gpu.samples.utilization_percent = np.where(percent > 100, ABSENT, percent)
        return sorted(self._gpus.values(), key=lambda gpu: gpu.index)


def _joined(blocks: list[tuple[int, dict[str, Ints]]]) -> GpuSamples:
    def absent(count: int) -> Ints:
        return np.broadcast_to(np.int32(ABSENT), count)

    total = sum(count for count, _ in blocks)
    columns = [
        np.concatenate([own.get(name, absent(count)) for count, own in blocks])
        if any(name in own for _, own in blocks)
        else absent(total)
        for name in GpuSamples.__struct_fields__[1:]
    ]
    return GpuSamples(np.arange(total, dtype=np.int32), *columns)
