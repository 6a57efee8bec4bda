"""Ends the job at a step boundary without running any more of its code."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import time

from . import records
from .journal import Journal
from .temporary import note_those_in_use

LAUNCHER_PATIENCE_S = 60


def stop_job(journal: Journal, step: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    with contextlib.suppress(Exception):
        # A loader's handler would raise when one of its workers dies.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(Exception):
        for child in multiprocessing.active_children():
            if child.pid:
                os.kill(child.pid, signal.SIGKILL)
        # Unlinks the queues' semaphores, which would otherwise be reported as leaked.
        multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
    with contextlib.suppress(Exception):
        note_those_in_use(journal.folder)
    try:
        journal.write(records.Stopped(step))
        # Exiting now would let a shell script go on to its next command, so the launcher ends
        # the whole tree, parents first.
        if not journal.broken:
            time.sleep(LAUNCHER_PATIENCE_S)
    finally:
        os._exit(0)
