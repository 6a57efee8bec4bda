"""What the HTML report draws beyond the report's own figures. It is no stable format."""

import msgspec

from whyidle.model.report import Place


class Series(msgspec.Struct):
    at_s: list[float]
    values: list[float | None]


class Stall(msgspec.Struct):
    at_s: float
    ms: float
    cause: str


class Lane(msgspec.Struct):
    """Pieces that follow each other without a gap."""

    name: str
    edges_us: list[float]  # One more than there are pieces.
    causes: list[int]
    labels: list[int]  # Into Detail.labels, or -1.
    places: list[int]  # Into Detail.places, or -1.


class Detail(msgspec.Struct):
    device: str
    step_ms: Series | None = None
    stalls: list[Stall] = []
    gpu_percent: Series | None = None
    busy_cores: Series | None = None
    lanes: list[Lane] = []
    labels: list[str] = []
    places: list[list[Place]] = []
    is_cut: bool = False  # Whether the lanes hold only the start of what was profiled.
