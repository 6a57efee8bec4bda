"""Builds a virtual environment for each library in `make test-stacks`, and keeps it.

They lie in WHYIDLE_STACKS. uv links their files to one cache, so torch takes its space once.
"""

import os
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


def built(name):
    """Gives the environment's folder of programs."""
    folder, uv = HOME / name, [sys.executable, "-m", "uv", "--quiet"]
    if not (folder / "ready").exists():
        links = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        install = [*uv, "pip", "install", "--python", folder / "bin/python", *links]
        subprocess.run([*install, *PACKAGES[name]], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def built_from_pins(name, pins, python):
    """With pip, since uv does not support the old Pythons that some systems need."""
    folder = HOME / name
    if not (folder / "ready").exists():
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "--no-deps", "-r", pins], check=True)
        (folder / "ready").touch()
    return folder / "bin"
