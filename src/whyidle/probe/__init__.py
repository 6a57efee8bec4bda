"""Runs inside the job: Python 3.6 or later, the standard library and the job's own framework."""

import os

from .imports import after_import


def install(folder: str) -> None:
    """Wait for a framework. A process that imports none pays for nothing else."""
    plan, plan_path = None, os.path.join(folder, "plan.json")
    if os.path.exists(plan_path):
        from .plan import Plan

        plan = Plan.read(plan_path)
        plan.begin()

    def watch_torch(_module: object) -> None:
        from .journal import Journal

        journal = Journal(folder)
        try:
            from . import pytorch

            pytorch.install(journal, plan)
        except Exception as error:
            journal.note_failure("PyTorch", error)

    after_import("torch", watch_torch)
