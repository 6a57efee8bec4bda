"""The options that every trainer has, and the clock that runs only while it trains."""

import argparse
import json
import time
from pathlib import Path

VALIDATIONS = 10


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tuned", action="store_true", help="train as whyidle advised")
    parser.add_argument("--seconds", type=float, default=30, help="how long to train")
    parser.add_argument("--width", type=int, help="of the model; the default is larger on a GPU")
    parser.add_argument("--curve", type=Path, help="write each validation to this JSON file")
    return parser


class Course:
    def __init__(self, options: argparse.Namespace, speaks: bool = True) -> None:
        self.points: list[dict[str, float]] = []
        self._options = options
        self._speaks = speaks
        self._trained_s = 0.0
        self._resumed_s = time.time()

    @property
    def is_over(self) -> bool:
        return len(self.points) >= VALIDATIONS

    def is_validation_due(self) -> bool:
        return time.time() - self._resumed_s >= self._options.seconds / VALIDATIONS

    def validate(self, tokens: float, validation_loss) -> None:
        """Call this once the device has caught up, with the tokens since the last time."""
        paused_s = time.time()
        self._trained_s += paused_s - self._resumed_s
        point = {"from_s": self._resumed_s, "to_s": paused_s, "trained_s": self._trained_s}
        self.points.append(point | {"tokens": tokens, "loss": validation_loss()})
        if self._speaks:
            rate, loss = tokens / (paused_s - self._resumed_s), self.points[-1]["loss"]
            print(f"{self._trained_s:6.1f} s {rate:12,.0f} tokens/s   validation loss {loss:.4f}")
            if self._options.curve:
                self._options.curve.write_text(json.dumps(self.points))
        self._resumed_s = time.time()
