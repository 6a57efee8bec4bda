"""Journals the job's settings and its memory, less often as the run goes on."""

import importlib.util
import os
from typing import Any, Dict

from . import records
from .clock import now_ns
from .heap import private_bytes
from .watch import Watch

SETTINGS_READ_AT_CALLS = (1, 8)
SETTINGS_INTERVAL_RANGE_NS = (50000000, 10000000000)
LEAST_MEMORY_INTERVAL_NS = 250000000


class Readings:
    def __init__(self, watch: Watch) -> None:
        self.facts: Dict[str, Any] = {}  # Settings that the runtime does not know.
        self._watch = watch
        self._has_whyidle = importlib.util.find_spec("whyidle") is not None
        self.reset()

    def reset(self) -> None:
        self._interval_ns = SETTINGS_INTERVAL_RANGE_NS[0]
        self._born_ns = self._next_memory_ns = now_ns()
        self._facts_read: Dict[str, Any] = {}
        self.journal_anew()

    def journal_anew(self) -> None:
        """Journal the settings after this step, even if they have not changed."""
        self.settings: Dict[str, Any] = {}
        self._next_settings_ns = 0

    def read_soon(self) -> None:
        self._next_settings_ns = 0

    def after_step(self, end_ns: int) -> None:
        watch = self._watch
        is_due = watch.steps.calls in SETTINGS_READ_AT_CALLS or end_ns >= self._next_settings_ns
        if is_due or self.facts != self._facts_read:
            watch.hooks.attempt("settings", self._read_settings)
        watch.hooks.attempt("device clock", watch.runtime.after_step, end_ns)
        if end_ns >= self._next_memory_ns:
            watch.hooks.attempt("memory", self._read_memory)

    def _read_settings(self) -> None:
        runtime = self._watch.runtime
        self._next_settings_ns = now_ns() + self._interval_ns
        self._interval_ns = min(2 * self._interval_ns, SETTINGS_INTERVAL_RANGE_NS[1])
        self._facts_read = dict(self.facts)
        settings = {
            "graph_runtime": not runtime.is_eager,
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "has_whyidle": self._has_whyidle,
            **runtime.read_settings(),
            **self.facts,
        }
        if settings != self.settings:
            self.settings = settings
            self._watch.journal.write(records.Settings(now_ns(), settings))

    def _read_memory(self) -> None:
        at_ns, watch = now_ns(), self._watch
        self._next_memory_ns = at_ns + max(LEAST_MEMORY_INTERVAL_NS, (at_ns - self._born_ns) // 200)
        watch.journal.write(records.Memory(at_ns, private_bytes(), watch.runtime.device_bytes()))
