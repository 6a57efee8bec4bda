"""The result, field for field as the JSON report has it. What was not measured is None."""

from typing import Literal

import msgspec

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


class Throughput(msgspec.Struct):
    steps: int | None = None
    step_ms: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    steady_steps: int | None = None
    startup_s: float | None = None
    warmup_s: float | None = None


class LedgerReport(msgspec.Struct):
    span_ms: float
    causes_ms: dict[str, float]
    per: Literal["step", "trace"]


class DeviceReport(msgspec.Struct):
    id: str
    rank: int
    name: str | None
    utilization: float | None
    activity_ms: float | None
    activity_span_ms: float | None
    ledger: LedgerReport | None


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
