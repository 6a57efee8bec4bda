"""Follows the journals as they grow."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

from whyidle.model.fixes import SWITCHED_OFF

RANK_PATIENCE_S = 10.0
_GAVE_UP = re.compile(rb'\["fix", "(\w+)", "([\w-]+)", ("%b.*"), -?\d+\]' % SWITCHED_OFF.encode())


@dataclass
class _Tail:
    offset: int = 0
    steps: int = 0
    stopped: bool = False


class Progress:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tails: dict[Path, _Tail] = {}
        self.steps_at_window_end: int | None = None
        self._stop_by_s = float("inf")
        self.switched_off: dict[str, str] = {}  # By fix: when and why.

    def update(self) -> None:
        for path in self.folder.glob("*.jsonl"):
            tail = self._tails.setdefault(path, _Tail())
            with path.open("rb") as journal:
                journal.seek(tail.offset)
                text = journal.read()
            text = text[: text.rfind(b"\n") + 1]
            tail.offset += len(text)
            tail.steps += text.count(b'["step",')
            tail.stopped |= b'["stopped"]' in text
            for name, value, reason in _GAVE_UP.findall(text):
                self.switched_off[f"{name.decode()}={value.decode()}"] = json.loads(reason)
            if b'["window", "closed"' in text:
                self.steps_at_window_end = tail.steps

    @property
    def steps(self) -> int:
        return max((tail.steps for tail in self._tails.values()), default=0)

    @property
    def any_stopped(self) -> bool:
        return any(tail.stopped for tail in self._tails.values())

    @property
    def has_stopped(self) -> bool:
        """Once one rank has stopped, the others get a while to reach the same step."""
        if not self.any_stopped:
            return False
        self._stop_by_s = min(self._stop_by_s, time.monotonic() + RANK_PATIENCE_S)
        everyone = all(tail.stopped for tail in self._tails.values() if tail.steps)
        return everyone or time.monotonic() >= self._stop_by_s
