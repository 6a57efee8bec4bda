"""What `check` finds in an environment, and what it makes of that."""

from typing import Literal

import msgspec

from whyidle.model.report import Report
from whyidle.model.sensors import Machine


class Attempt(msgspec.Struct):
    """How far a framework got towards computing on the GPU."""

    stage: str  # The last that it began: import, devices, compute or done.
    version: str | None = None
    gpu_build: bool | None = None
    cuda_build: str | None = None
    architectures: list[str] = []
    device: str | None = None
    error: str | None = None
    log: str = ""


class Environment(msgspec.Struct):
    python: str
    packages: dict[str, str]  # Versions, by normalised name.
    attempts: dict[str, Attempt]
    machine: Machine
    visible_devices: str | None
    container: Literal["docker", "apptainer"] | None
    has_nvidia_hardware: bool


class Problem(msgspec.Struct):
    cause: str
    message: str
    commands: list[str] = []


class FrameworkReport(msgspec.Struct):
    name: str
    installed: bool
    version: str | None = None
    on_gpu: bool | None = None
    device: str | None = None
    problems: list[Problem] = []


class Checkup(Report, kw_only=True):
    python: str
    driver_version: str | None
    cuda_version: str | None
    machine_problem: Problem | None
    frameworks: list[FrameworkReport]
