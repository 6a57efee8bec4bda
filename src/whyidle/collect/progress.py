"""Follows the journals as they grow."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class _Tail:
    offset: int = 0
    steps: int = 0
    stopped: bool = False


class Progress:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tails: dict[Path, _Tail] = {}
        self.steps_at_window_end: int | None = None

    def update(self) -> None:
        for path in self._folder.glob("*.jsonl"):
            tail = self._tails.setdefault(path, _Tail())
            with path.open("rb") as journal:
                journal.seek(tail.offset)
                text = journal.read()
            text = text[: text.rfind(b"\n") + 1]
            tail.offset += len(text)
            tail.steps += text.count(b'["step",')
            tail.stopped |= b'["stopped"]' in text
            if b'["window", "closed"' in text:
                self.steps_at_window_end = tail.steps

    @property
    def steps(self) -> int:
        return max((tail.steps for tail in self._tails.values()), default=0)

    @property
    def any_stopped(self) -> bool:
        return any(tail.stopped for tail in self._tails.values())

    @property
    def all_stopped(self) -> bool:
        return all(tail.stopped for tail in self._tails.values() if tail.steps)
