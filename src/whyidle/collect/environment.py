"""Looks at an environment and its machine. Each framework gets a process that it may crash."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from whyidle.collect.nvml import open_driver
from whyidle.model.checkup import Attempt, Environment
from whyidle.model.errors import InputError
from whyidle.probe.adapters import TITLES

SCRIPT = Path(__file__).parents[1] / "probe" / "adapters" / "try_gpu.py"
PATIENCE_S = 180
LOG_BYTES = 20_000
# By default a graph runtime takes all of a GPU's memory, which a running job may need.
VARIABLES = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "TF_CPP_VMODULE": "dso_loader=1",  # Names the libraries that it could not load.
}


def inspect_environment(python: str | None, say: Callable[[str], None]) -> Environment:
    python = _interpreter(python)
    listing = _run(python, "packages")
    if "versions" not in listing:
        raise InputError(f"{python} is not Python 3.6 or later. Give --python an interpreter.")
    packages, attempts = listing["versions"], {}
    for name, title in TITLES.items():
        # A package whose files are gone is installed all the same, and broken.
        variants = (name, f"{name}-gpu", f"{name}-cpu")
        if name in listing["importable"] or any(each in packages for each in variants):
            say(f"trying {title}")
            attempts[name] = msgspec.convert({"stage": "import"} | _run(python, name), Attempt)
    return Environment(
        python=python,
        packages=packages,
        attempts=attempts,
        machine=open_driver()[0],
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        container=_container(),
        has_nvidia_hardware=_has_nvidia_hardware(),
    )


def _interpreter(given: str | None) -> str:
    if given is not None:
        path = os.path.join(given, "bin", "python") if os.path.isdir(given) else given
        if found := shutil.which(path):
            return os.path.abspath(found)
        raise InputError(f"There is no Python at {given}. Give --python an interpreter's path.")
    is_active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not is_active and any(map(importlib.util.find_spec, TITLES)):
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable


def _run(python: str, task: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="whyidle-") as folder:
        report, log = Path(folder, "report"), Path(folder, "log")
        try:
            with log.open("wb") as stream:
                code = subprocess.run(
                    [python, str(SCRIPT), task, str(report)],
                    env=os.environ | VARIABLES,
                    stdin=subprocess.DEVNULL,
                    stdout=stream,
                    stderr=stream,
                    timeout=PATIENCE_S,
                ).returncode
            ending = (
                f"it crashed with {'signal' if code < 0 else 'exit code'} {abs(code)}"
                if code
                else None
            )
        except subprocess.TimeoutExpired:
            ending = f"it hung for {PATIENCE_S} s"
        except OSError as error:
            raise InputError(f"Cannot run {python}: {error.strerror}.") from error
        facts: dict[str, Any] = {"error": ending}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            facts |= msgspec.json.decode(report.read_bytes())
        return facts | {"log": log.read_bytes()[-LOG_BYTES:].decode(errors="replace")}


def _container() -> Literal["docker", "apptainer"] | None:
    if os.path.exists("/.singularity.d"):
        return "apptainer"
    marked = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
    return "docker" if marked or "KUBERNETES_SERVICE_HOST" in os.environ else None


def _has_nvidia_hardware() -> bool:
    """A container sees its host's PCI devices and kernel, even when it was given no GPU."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith("0x10de") and kind.startswith("0x03"):
                return True
    return os.path.exists("/proc/driver/nvidia")
