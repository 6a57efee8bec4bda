"""The result, field for field as the JSON report has it. What was not measured is None."""

from typing import Literal

import msgspec

from whyidle.model.recording import ThreadLoad

Evidence = dict[str, int | float | str | bool | None]


class Place(msgspec.Struct):
    file: str
    line: int
    code: str | None
    function: str
    role: Literal["time", "caller", "setting"]


class Finding(msgspec.Struct):
    rule: str
    share: float | None
    at_most: float | None
    estimated: bool
    ranks: list[int]
    devices: list[str]
    where: list[Place]
    message: str
    evidence: Evidence
    advice: list[str]
    fixes: list[str]  # The advice that is a setting, each as name=value.
    predicted: tuple[float, float] | None = None  # The speed-up with half of it gone, and with all.
    is_ceiling: bool = False  # Whether no cure can beat `at_most`, which is otherwise an estimate.


class Throughput(msgspec.Struct):
    steps: int | None = None
    step_ms: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    steady_steps: int | None = None
    startup_s: float | None = None
    warmup_s: float | None = None
    step: Literal["update", "call", "token"] | None = None  # What one is.
    batches_per_step: float | None = None
    batch_size: float | None = None  # Of one rank.
    sample: Literal["example", "environment step", "sequence"] | None = None


class PhaseReport(msgspec.Struct):
    steps: int | None
    step_ms: float | None
    samples_per_s: float | None
    verdict: str
    change: str | None = None  # What began it.
    batch_size: float | None = None
    is_reported: bool = True  # Whether the rest of the report is of this one.
    findings: list[Finding] = []


class Startup(msgspec.Struct):
    """Until the first step's end."""

    parts_s: dict[str, float]
    where: list[Place]  # The slowest line that is no import.


class LedgerReport(msgspec.Struct):
    span_ms: float
    causes_ms: dict[str, float]
    per: Literal["step", "trace"]
    steps: int | None = None  # In the span, if they are known.


class SensorReport(msgspec.Struct):
    """Means of the driver's readings, but for memory, which is the peak."""

    index: int
    readings: int
    used_by_job: bool | None
    memory_used_mib: int | None
    memory_total_mib: int | None
    power_w: float | None
    power_limit_w: int | None
    clock_mhz: float | None
    temperature_c: float | None
    sm_activity: float | None
    tensor_activity: float | None
    compute_processes: int | None
    dips: dict[str, float] | None


class HostReport(msgspec.Struct):
    usable_cores: float
    busy_cores: float
    waiting_threads: float
    io_wait_share: float | None
    disk_read_bytes_per_s: float | None
    swap_bytes: int | None
    busiest_threads: list[ThreadLoad]


class Collectives(msgspec.Struct):
    """In a step, of the time with no computing beside them."""

    waiting_ms: float
    transfer_ms: float | None


class Ceiling(msgspec.Struct):
    at_most: float | None  # The speed-up without all the findings.
    busy_then: float | None
    busy_at_most: float | None  # With this model and batch, if the host took no time at all.


class WhatIf(msgspec.Struct):
    """Speed-ups on other hardware, by replay, with the job's settings as they are."""

    gpu_2x: float
    gpu_unlimited: float
    cpu_2x: float
    cores_2x: float | None


class DeviceReport(msgspec.Struct):
    id: str
    rank: int
    name: str | None
    utilization: float | None
    activity_ms: float | None
    activity_span_ms: float | None
    ledger: LedgerReport | None
    sensors: SensorReport | None = None
    collectives: Collectives | None = None
    step_ms: float | None = None


class Share(msgspec.Struct):
    name: str
    ms: float
    kind: str | None = None  # A module's class.


class Line(msgspec.Struct):
    place: Place
    ms: float  # With the backward pass of its operators.


class Compute(msgspec.Struct):
    """Where a step's computing goes, largest first. A module's time is without its children's."""

    modules: list[Share]
    operators: list[Share]
    passes_ms: dict[str, float] | None
    peak_memory_bytes: int | None
    memory_bytes: int | None  # All of the GPU's.
    flops_per_s: float | None
    peak_flops_per_s: float | None  # Dense, in 16 bits.
    advice: list[str]
    lines: list[Line] = []


class Report(msgspec.Struct, kw_only=True):
    schema: int = 1
    verdict: str
    summary: str
    throughput: Throughput
    devices: list[DeviceReport]
    findings: list[Finding]
    would_not_help: list[str]
    notes: list[str]
    next: str | None = None
    exit_code: int | None = None
    host: HostReport | None = None
    sampled: bool = False
    ceiling: Ceiling | None = None
    what_if: WhatIf | None = None
    shown_device: int | None = None  # The place in `devices` of the one that the summary is of.
    compute: Compute | None = None
    phases: list[PhaseReport] = []
    startup: Startup | None = None
    environment: dict[str, str] = {}  # Versions and hardware, as far as they are known.
    files: list[str] = []  # Given only where files of several jobs were explained together.
    other_jobs: "list[Report]" = []
