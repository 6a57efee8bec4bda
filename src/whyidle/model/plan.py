"""What the probe is asked to do beyond watching. It reads these fields by name."""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec


class LoaderIdentity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Tells the training loader from the others as it is built."""

    dataset: str  # The name of its class.
    line: str  # The text of the line that builds the loader.
    shuffled: bool


class Setup(msgspec.Struct, frozen=True):
    """A way to run the job: fixes inside it, and values for its own flags."""

    fixes: dict[str, str] = {}
    flags: dict[str, str] = {}
    loader: LoaderIdentity | None = None

    @property
    def labels(self) -> list[str]:
        return [f"{name}={value}" for name, value in (*self.flags.items(), *self.fixes.items())]

    def plus(self, change: "Setup") -> "Setup":
        return Setup(self.fixes | change.fixes, self.flags | change.flags, self.loader)

    def fill(self, command: Sequence[str]) -> list[str]:
        """Braces around any other name are the command's own."""

        def value(match: re.Match[str]) -> str:
            return self.flags.get(match[1], match[0])

        return [re.sub(r"\{([^{}]+)\}", value, argument) for argument in command]


Diagnosis = Literal["light", "profiled"]


class Block(msgspec.Struct, frozen=True):
    """A stretch of a trial, in calls of the training step. One call may make several steps."""

    settle_calls: int
    timed_calls: int  # This many are timed again and again, until each `least` is reached.
    least_s: float = 0
    least_calls: int = 0  # Given up after `most_s`.
    most_s: float = 0
    most_calls: int | None = None
    fixes: dict[str, str] = {}  # Switched on for it. Those of the plan stay on.
    kept: dict[str, str] = {}  # What a real run goes back to, if no further block comes.
    begins_comparison: bool = False  # The other fixes may then free what they hold.
    counts: bool = True  # Whether every step's work is counted.
    checks: bool = False  # Whether losses and checksums of the data are kept.
    diagnosis: Diagnosis | None = None
    keeps_snapshot: bool = False  # Of a job's first block.
    # From the snapshot, or with the weights held as they are; on the batches from `first_batch`.
    replay: Literal["train", "held"] | None = None
    first_batch: int = 0


class Protection(msgspec.Struct):
    scratch: str
    overlaid: list[str]
    divert: bool
    allowed_hosts: Sequence[tuple[str | None, int | None]]
    is_supervised: bool  # Whether the supervisor judges each connection.
    shared_entries: list[str]  # The user's, in /dev/shm, unless that is overlaid.


class Plan(msgspec.Struct):
    fixes: dict[str, str]
    loader: LoaderIdentity | None = None
    trial: Block | None = None  # The first. The others come as files.
    protection: Protection | None = None
    online: list[str] | None = None  # Under `run --auto`: the fixes that it may order.
