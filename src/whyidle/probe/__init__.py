"""Runs inside the job: Python 3.6 or later, the standard library and the job's own framework."""

from .imports import after_import


def install(folder: str) -> None:
    """Wait for a framework. A process that imports none pays for nothing else."""

    def watch_torch(_module: object) -> None:
        from .journal import Journal

        journal = Journal(folder)
        try:
            from . import pytorch

            pytorch.install(journal)
        except Exception as error:
            journal.note_failure("PyTorch", error)

    after_import("torch", watch_torch)
