"""Notices when the training loop changes a dataset. Workers have a copy, and would miss that."""

import contextlib
import os
import re
import stat
from typing import Any, Dict, List, Optional

from ...core.clock import now_ns
from ...core.fix import first_line
from ...core.hooks import came_from_signal_handler
from .fingerprint import QUICK, THOROUGH, Depth, fingerprint, is_own

REST_PER_UNIT_OF_WORK = 50
READS_WATCHED = 3
_CONNECTION = re.compile("(connection(pool)?|socket|session)$", re.IGNORECASE)


class DatasetGuard:
    """Watches one loader's dataset. Each call is given the loader, so that none is kept alive."""

    def __init__(self, loader: Any) -> None:
        self.changed_in_epoch = self.changed_at_all = False
        # Why workers' copies of it would go wrong. Only a job that no tuning has checked asks.
        self.copying_fault: Optional[str] = None
        self.is_iterated_twice = False  # At once, which one set of persistent workers cannot serve.
        self.failure: Optional[str] = None
        self.reads = 0
        self._quick = self._read(loader, QUICK)
        self._thorough: Optional[List[Any]] = None
        self._thorough_due_ns = 0
        self._positions: Dict[int, int] = {}

    def before_epoch(self, loader: Any) -> None:
        self._thorough_due_ns = 0
        self.changed_at_all |= self._has_changed(loader) and self.reads > 0

    def before_batch(self, loader: Any) -> None:
        if self._has_changed(loader):
            self.changed_in_epoch = self.changed_at_all = True
        self._positions = read_positions() if self.reads < READS_WATCHED else {}

    def after_batch(self, loader: Any, by_worker: bool) -> None:
        self.reads += 1
        if self._positions and not self._positions.items() <= read_positions().items():
            self.copying_fault = "the dataset reads one open file, which workers would share"
        before, self._quick = self._quick, self._read(loader, QUICK)
        if by_worker:
            self.changed_in_epoch |= before != self._quick  # By another thread.
            self._thorough = self._thorough or self._read(loader, THOROUGH)
            return
        # What a dataset changes in itself as it is read is no change by the loop.
        self._thorough = None
        if before != self._quick:
            self.copying_fault = "the dataset changes itself as it is read, such as its generator"
        elif self.reads == 1 and any(map(_is_connection, before)):
            self.copying_fault = "the dataset holds a connection, which workers would share"

    def _read(self, loader: Any, depth: Depth) -> List[Any]:
        try:
            return fingerprint((loader.dataset, loader.collate_fn), depth)
        except Exception as error:
            if came_from_signal_handler(error):
                raise
            self.failure = "its dataset cannot be watched for changes, with " + first_line(error)
            return []

    def _has_changed(self, loader: Any) -> bool:
        before, self._quick = self._quick, self._read(loader, QUICK)
        has_changed, start_ns = before != self._quick, now_ns()
        if self._thorough is not None and (has_changed or start_ns >= self._thorough_due_ns):
            before, self._thorough = self._thorough, self._read(loader, THOROUGH)
            self._thorough_due_ns = start_ns + REST_PER_UNIT_OF_WORK * (now_ns() - start_ns)
            has_changed |= before != self._thorough
        return has_changed


def _is_connection(fact: Any) -> bool:
    return isinstance(fact, type) and not is_own(fact) and bool(_CONNECTION.search(fact.__name__))


def read_positions() -> Dict[int, int]:
    """Return the position of each file that is open for reading. Forked workers share those."""
    import fcntl

    positions = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            readable = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if readable and stat.S_ISREG(os.fstat(number).st_mode):
                positions[number] = os.lseek(number, 0, os.SEEK_CUR)
    return positions
