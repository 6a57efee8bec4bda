"""What the driver and the system's tools say about the machine. ABSENT and None were not read."""

from enum import IntFlag
from statistics import fmean

import msgspec

from whyidle.model.columns import Ints, Table


class ClockEvent(IntFlag):
    """Why the clock is below its maximum, numbered as the driver does."""

    IDLE = 0x1
    POWER_CAP = 0x4
    HARDWARE_SLOWDOWN = 0x8
    SOFTWARE_THERMAL = 0x20
    HARDWARE_THERMAL = 0x40
    POWER_BRAKE = 0x80


class GpuSamples(Table):
    at_ns: Ints  # In text, the number of the reading.
    utilization_percent: Ints
    memory_mib: Ints
    power_w: Ints
    clock_mhz: Ints
    temperature_c: Ints
    clock_events: Ints
    sm_percent: Ints
    tensor_percent: Ints


class GpuProcess(msgspec.Struct):
    pid: int
    first_ns: int
    last_ns: int
    name: str | None = None
    memory_mib: int | None = None
    computes: bool = True  # Or else it draws, as a desktop does.
    is_job: bool | None = None
    was_active: bool | None = None


class GpuSensors(msgspec.Struct):
    index: int  # As nvidia-smi numbers it, which CUDA need not.
    samples: GpuSamples
    name: str | None = None
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    memory_total_mib: int | None = None
    power_limit_w: int | None = None
    max_clock_mhz: int | None = None
    mig: bool = False
    was_lost: bool = False
    processes: list[GpuProcess] | None = None


class CpuSplit(msgspec.Struct):
    """One line of top or iostat, over all cores and all processes."""

    idle_percent: float
    io_wait_percent: float

    @classmethod
    def mean(cls, splits: list["CpuSplit"]) -> "CpuSplit":
        idle = fmean(each.idle_percent for each in splits)
        return cls(idle, fmean(each.io_wait_percent for each in splits))


class Machine(msgspec.Struct):
    gpus: list[GpuSensors]
    is_text: bool = False  # Pasted or logged, and so with no knowledge of which job is meant.
    driver_version: str | None = None
    cuda_version: tuple[int, int] | None = None  # The newest that the driver can run.
    driver_error: str | None = None
    top: list[CpuSplit] = []
    iostat: list[CpuSplit] = []
