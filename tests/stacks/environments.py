"""Builds and keeps the environments of `make test-stacks` and `make test-versions`.

They lie in WHYIDLE_STACKS. uv links their files to one cache, so torch takes its space once.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("WHYIDLE_STACKS") or Path.home() / ".cache/whyidle-stacks")
TORCH, VISION = ["torch==2.13.0"], ["torch==2.14.1", "torchvision==0.29.1"]
PACKAGES = {
    "transformers": [*TORCH, "transformers", "accelerate", "datasets"],
    "trl": [*TORCH, "trl"],
    "accelerate": [*TORCH, "accelerate"],
    "lightning": [*TORCH, "lightning", "hydra-core"],
    "timm": [*VISION, "timm"],
    "ultralytics": [*VISION, "ultralytics"],
    "stable-baselines3": [*TORCH, "stable-baselines3"],
    "sentence-transformers": [*TORCH, "sentence-transformers", "datasets"],
    "ray": [*TORCH, "ray[train]"],
    "torch-geometric": [*TORCH, "torch-geometric"],
    "flax": ["flax", "optax"],
    "fsdp2": [*TORCH, "numpy"],
}
UV = [sys.executable, "-m", "uv", "--quiet"]


def built(name):
    """Gives the environment's folder of programs."""
    folder = HOME / name
    if not (folder / "ready").exists():
        subprocess.run([*UV, "venv", "--clear", "--python", sys.executable, folder], check=True)
        install(folder, PACKAGES[name])
    return folder / "bin"


def built_by_conda(python, packages):
    """The same, around that version of conda-forge's Python."""
    folder = HOME / f"conda-{python}"
    HOME.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two tests may want it at once.
        if not (folder / "ready").exists():
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            assert conda, "These tests need micromamba, mamba or conda on the PATH."
            shutil.rmtree(folder, ignore_errors=True)
            create = [conda, "create", "-qy", "--override-channels", "-c", "conda-forge"]
            subprocess.run([*create, "-p", folder, f"python={python}"], check=True)
            install(folder, packages)
        elif (folder / "ready").read_text() != repr(packages):  # Such as another clone's whyidle.
            install(folder, packages)
    return folder / "bin"


def install(folder, packages):
    links = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
    command = [*UV, "pip", "install", "--python", folder / "bin/python", *links]
    subprocess.run([*command, *packages], check=True)
    (folder / "ready").write_text(repr(packages))


def built_from_pins(name, pins, python):
    """With pip, since uv does not support the old Pythons that some systems need."""
    folder = HOME / name
    if not (folder / "ready").exists():
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "--no-deps", "-r", pins], check=True)
        (folder / "ready").touch()
    return folder / "bin"
