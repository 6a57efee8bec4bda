"""Follows the journals as they grow."""

import time
from collections import Counter
from pathlib import Path

from whyidle.collect.cache import CacheWatch
from whyidle.model.journal import decode_records
from whyidle.probe.core import records
from whyidle.probe.core.steps import MODEL_CALL

RANK_PATIENCE_S = 10.0
STEPS_WITHOUT_WINDOW = 40
LATE_INPUT_SHARE = 0.3
PAUSES = ("evaluation", "checkpoint")


class Progress:
    def __init__(self, folder: Path, pid: int = 0) -> None:
        self.pid = pid  # Of the command.
        self.folder = folder
        self.steps_at_window_end: int | None = None
        self.switched_off: dict[str, str | None] = {}  # By fix: when and why.
        self.is_paused = self.is_training = False
        self.active_s = time.monotonic()  # When a step last ended, or a hook ran.
        self.stopped: set[Path] = set()
        self.cache = CacheWatch(folder)
        self._offsets: Counter[Path] = Counter()
        self._steps: Counter[Path] = Counter()
        self._steps_ns: Counter[Path] = Counter()
        self._pauses_ns: Counter[Path] = Counter()
        self.steps_late_for_input = 0  # Of all ranks.
        self._pause_in_step_ns: Counter[Path] = Counter()
        self._stop_by_s = float("inf")

    def update(self) -> list[records.BlockResult | records.BatchRead]:
        """Read what the journals have gained, and return the records of a trial among it."""
        news = []
        self.cache.attach()
        for path in self.folder.glob("*.jsonl"):
            if path.stat().st_size == self._offsets[path]:
                continue
            with path.open("rb") as journal:
                journal.seek(self._offsets[path])
                lines = journal.read().split(b"\n")[:-1]
            self._offsets[path] += sum(map(len, lines)) + len(lines)
            for record in decode_records(lines):
                if isinstance(record, records.Step):
                    self._steps[path] += 1
                    self._steps_ns[path] += record.end_ns - record.start_ns
                    self._pauses_ns[path] += self._pause_in_step_ns.pop(path, 0)
                    self.is_paused, self.active_s = False, record.end_ns / 1e9
                    is_late = record.input_ns > LATE_INPUT_SHARE * (record.end_ns - record.start_ns)
                    self.steps_late_for_input += is_late
                    self.is_training = record.inferred != MODEL_CALL
                elif isinstance(record, records.Span) and record.cause in PAUSES:
                    self._pause_in_step_ns[path] += record.own_ns
                elif isinstance(record, records.TrainingBegan):
                    self.steps_at_window_end = None
                    for totals in (self._steps, self._steps_ns):
                        totals.pop(path, None)
                elif isinstance(record, records.Active):
                    self.active_s = record.at_ns / 1e9
                elif isinstance(record, records.Paused):
                    self.is_paused = True
                elif isinstance(record, records.Stopped):
                    self.stopped.add(path)
                elif isinstance(record, records.Window):
                    self.steps_at_window_end = self._steps[path]
                elif isinstance(record, records.FixState) and record.gave_up:
                    self.switched_off[f"{record.name}={record.value}"] = record.obstacle
                elif isinstance(record, records.BlockResult | records.BatchRead):
                    news.append(record)
        return news

    @property
    def trainers(self) -> list[Path]:
        return list(self._steps)

    @property
    def steps(self) -> int:
        return max(self._steps.values(), default=0)

    @property
    def can_be_diagnosed(self) -> bool:
        return self.steps > (self.steps_at_window_end or STEPS_WITHOUT_WINDOW) + 3

    @property
    def paused_s(self) -> float:
        return max(self._pauses_ns.values(), default=0) / 1e9

    @property
    def stepping_s(self) -> float:
        """The time of all steps so far, without their evaluation and saves."""
        return max((self._steps_ns - self._pauses_ns).values(), default=0) / 1e9

    @property
    def has_stopped(self) -> bool:
        """Whether all ranks have stopped, or one has and the others have had a while to."""
        if not self.stopped:
            return False
        self._stop_by_s = min(self._stop_by_s, time.monotonic() + RANK_PATIENCE_S)
        return self.stopped >= self._steps.keys() or time.monotonic() >= self._stop_by_s
