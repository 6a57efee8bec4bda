"""Runs inside the job: Python 3.6 or later, the standard library and the job's own framework."""

import os

from .adapters import ADAPTERS
from .core.imports import after_import

TYPE_CHECKING = False  # Importing typing would slow the start of every Python in the job.
if TYPE_CHECKING:
    from .probe import Probe

# Before 3.9 a script's file name is relative to this, and the job may go elsewhere.
try:
    START_FOLDER = os.getcwd()
except OSError:
    START_FOLDER = ""


def install(folder: str) -> None:
    """Wait for a framework. A process that imports none pays for nothing else."""
    plan, plan_path = None, os.path.join(folder, "plan.json")
    started: "list[Probe]" = []
    if os.path.exists(plan_path):
        from .plan import load

        plan = load(plan_path)
        # Workers may start before the fix goes on, so they must be ready to follow it.
        if plan.may_use("cache"):
            from .fixes.decoders import LINK_NAME, Decoders

            Decoders(os.path.join(folder, LINK_NAME)).install()

    if os.environ.get("WHYIDLE_STEPS"):
        from .core.temporary import note_socket_folders, note_sockets

        after_import("multiprocessing.util", lambda module: note_socket_folders(folder, module))
        after_import("multiprocessing.connection", lambda module: note_sockets(folder, module))

    def watch(module: object) -> None:
        from .probe import Probe

        if not started:
            started.append(Probe(folder, plan, bool(os.environ.get("WHYIDLE_LIGHT"))))
        started[0].watch(module)

    for name in ADAPTERS:
        after_import(name, watch)
