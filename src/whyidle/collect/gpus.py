"""Samples every GPU on a thread of its own, since a failing driver can block for good."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable

import psutil

from whyidle.collect.nvml import Device, open_driver
from whyidle.collect.pace import Pace
from whyidle.model.sensors import GpuProcess, GpuSamples, Machine

READING_S = 0.2  # The driver's figure changes no faster.
# Listing processes takes a lock in the driver, which the job's own calls need too.
LISTING_S = 2.0
CORE_SHARE = 0.002
DRIVER_PATIENCE_S = 2.0


class GpuSampler:
    def __init__(self, job_pids: Callable[[], set[int]]) -> None:
        self._job_pids = job_pids
        self._machine = Machine([], driver_error="it did not answer in time")
        self._devices: list[Device] = []
        self._rows: dict[int, list[list[int]]] = {}
        self._processes: dict[int, dict[int, GpuProcess]] = {}
        self._halt = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._halt.set()
        self._thread.join(DRIVER_PATIENCE_S)

    def _run(self) -> None:
        self._machine, self._devices = open_driver()
        reading, listing = Pace(READING_S, CORE_SHARE), Pace(LISTING_S, CORE_SHARE / 2)
        while self._devices and not self._halt.wait(reading.wait_s):
            with reading.sampling():
                self.read()
            if listing.is_due:
                with listing.sampling():
                    self._list_processes()

    def read(self) -> None:
        for device in self._devices:
            row = device.read(time.monotonic_ns())
            self._rows.setdefault(device.sensors.index, []).append(row)

    def _list_processes(self) -> None:
        now_ns = time.monotonic_ns()
        listings = [(device, device.processes()) for device in self._devices]
        job_pids = self._job_pids() if any(listed for _, listed in listings) else set()
        for device, listed in listings:
            if listed is None:
                continue
            known = self._processes.setdefault(device.sensors.index, {})
            active = device.active_pids() if len(listed) > 1 else set()
            for pid, memory_mib in listed.items():
                process = known.setdefault(pid, GpuProcess(pid, now_ns, now_ns, _name(pid)))
                process.last_ns, process.memory_mib = now_ns, memory_mib
                process.is_job = process.is_job or pid in job_pids
                if active:
                    process.was_active = process.was_active or pid in active

    def latest(self) -> dict[int, int]:
        """Each GPU's utilisation in percent, or ABSENT."""
        return {index: rows[-1][1] for index, rows in list(self._rows.items()) if rows}

    def machine(self) -> Machine:
        machine = copy.deepcopy(self._machine)
        for gpu, device in zip(machine.gpus, self._devices, strict=False):
            gpu.samples = GpuSamples.from_rows(list(self._rows.get(gpu.index, [])))
            gpu.was_lost = device.was_lost
            if gpu.index in self._processes:
                gpu.processes = list(map(copy.copy, list(self._processes[gpu.index].values())))
        return machine


def _name(pid: int) -> str | None:
    """Not its command line, which may hold another user's secrets."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return None
