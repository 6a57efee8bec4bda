"""What to type when a framework cannot reach the GPU. Shared by `check` and the rule not-on-gpu."""

import re
from collections.abc import Sequence

from whyidle.model.sensors import Machine

Version = tuple[int, int]

UNHIDE = "unset CUDA_VISIBLE_DEVICES"
# PyTorch's CUDA builds, newest first: the least driver for each, and the GPUs that it covers.
_TORCH_BUILDS = (
    ("cu130", (13, 0), (7, 5), (99, 0)),
    ("cu128", (12, 8), (10, 0), (99, 0)),
    ("cu126", (12, 0), (5, 0), (9, 9)),
    ("cu118", (11, 0), (3, 7), (9, 9)),
)


def version_of(text: str | None) -> Version | None:
    match = re.match(r"(\d+)(?:\.(\d+))?", text or "")
    return (int(match[1]), int(match[2] or 0)) if match else None


def torch_command(pip: str, machine: Machine, companions: Sequence[str]) -> str:
    """torchvision and torchaudio must be replaced together with torch."""
    driver = machine.cuda_version or (12, 6)
    capability = next((gpu.capability for gpu in machine.gpus if gpu.capability), (8, 0))
    fitting = (
        name
        for name, least_driver, oldest, newest in _TORCH_BUILDS
        if driver >= least_driver and oldest <= capability <= newest
    )
    build = next(fitting, "cu128" if capability >= (10, 0) else "cu118")
    packages = " ".join(["torch", *companions])
    return f"{pip} install --force-reinstall {packages} --index-url https://download.pytorch.org/whl/{build}"


def hiding(visible: str | None, machine: Machine) -> str | None:
    """CUDA stops at the first entry that names no GPU, so the first decides."""
    if visible is None:
        return None
    first = visible.split(",")[0].strip()
    by_index = first.isascii() and first.isdigit() and int(first) < len(machine.gpus)
    by_uuid = first.startswith("GPU-") and any(
        (g.uuid or "").startswith(first) for g in machine.gpus
    )
    if by_index or by_uuid or first.startswith("MIG-"):
        return None
    return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"


def driver_shortfall(build: Version | None, machine: Machine) -> str | None:
    driver = machine.cuda_version
    if build is None or driver is None:
        return None
    # From CUDA 11, a driver runs every build of its own major version.
    if build[0] > driver[0] or (build[0] < 11 and build > driver):
        return (
            f"the build needs CUDA {build[0]}.{build[1]}, and driver {machine.driver_version} is "
            f"too old: it runs up to {driver[0]}.{driver[1]}"
        )
    return None
