"""Suspends a job's processes, so that they neither work ahead nor compete with another job."""

import contextlib

import psutil

from whyidle.collect.host import process_tree


class Suspension:
    def __init__(self, parent_pid: int) -> None:
        """Suspend all that descends from this process, which itself runs on."""
        self._processes = process_tree(parent_pid)[1:]
        for process in self._processes[::-1]:
            with contextlib.suppress(psutil.Error):
                process.suspend()

    def end(self) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.resume()
