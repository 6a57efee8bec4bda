"""What the HTML report draws beyond the report's own figures. It is no stable format."""

import msgspec

from whyidle.model.report import Place


class Series(msgspec.Struct):
    at_s: list[float]
    values: list[float | None]
    is_averaged: bool = False


class Stall(msgspec.Struct):
    at_s: float
    step: int
    ms: float  # The whole step.
    lost_ms: float  # Beyond a usual one.
    cause: str


class Dip(msgspec.Struct):
    at_s: float
    percent: int
    cause: str | None  # What the job was doing, if anything stands out.


class Lane(msgspec.Struct):
    """Pieces that follow each other without a gap."""

    name: str
    edges_us: list[float]  # One more than there are pieces.
    causes: list[int]
    labels: list[int]  # Into DeviceTimeline.labels, or -1.
    places: list[int]  # Into DeviceTimeline.places, or -1.


class Operators(msgspec.Struct):
    """The outermost ones of each thread, by their start."""

    start_us: list[float]
    end_us: list[float]
    labels: list[int]


class DeviceTimeline(msgspec.Struct):
    device: str
    lanes: list[Lane] = []
    labels: list[str] = []
    places: list[list[Place]] = []
    operators: Operators | None = None
    step_edges_us: list[float] = []
    first_step: int = 1
    is_cut: bool = False  # Whether the lanes hold only the start of what was profiled.


class Detail(msgspec.Struct):
    step_ms: Series | None = None
    stalls: list[Stall] = []  # The longest.
    stall_count: int = 0
    gpu_percent: Series | None = None
    dips: list[Dip] = []
    startup_s: float | None = None
    profiled_s: list[tuple[float, float]] = []  # When the profiler slowed the steps.
    busy_cores: Series | None = None
    timelines: list[DeviceTimeline] = []
