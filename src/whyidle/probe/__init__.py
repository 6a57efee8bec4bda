"""Runs inside the job: Python 3.6 or later, the standard library and the job's own framework."""

import os

from .imports import after_import

FRAMEWORKS = ("torch", "tensorflow", "jax", "keras", "tf_keras")


def install(folder: str) -> None:
    """Wait for a framework. A process that imports none pays for nothing else."""
    plan, plan_path = None, os.path.join(folder, "plan.json")
    if os.path.exists(plan_path):
        from .plan import Plan

        plan = Plan.read(plan_path)
        plan.begin()

    def watch(module: object) -> None:
        from . import frameworks

        frameworks.watch(module, folder, plan)

    for name in FRAMEWORKS:
        after_import(name, watch)
