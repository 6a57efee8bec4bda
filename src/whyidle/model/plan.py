"""What the probe is asked to do beyond watching. It reads these fields by name."""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec

from whyidle.model.terms import OwnTerms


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
    update_ratio: float = 1  # Samples in an update, over the job's own. Its counts shrink by this.
    own_terms: OwnTerms | None = None

    @property
    def switches(self) -> dict[str, str]:
        """The fixes that the probe makes, where the job's own terms do not."""
        made = self.own_terms.fixes if self.own_terms else []
        return {name: value for name, value in self.fixes.items() if f"{name}={value}" not in made}

    @property
    def labels(self) -> list[str]:
        return [f"{name}={value}" for name, value in (*self.flags.items(), *self.fixes.items())]

    def plus(self, change: "Setup") -> "Setup":
        fixes, flags = self.fixes | change.fixes, self.flags | change.flags
        return Setup(fixes, flags, self.loader, self.update_ratio)

    def fill(self, command: Sequence[str]) -> list[str]:
        """Return the command with these flags. Braces around any other name are its own."""

        def value(match: re.Match[str]) -> str:
            return self.flags.get(match[1], match[0])

        added = self.own_terms.flags.items() if self.own_terms else ()
        filled = [re.sub(r"\{([^{}]+)\}", value, argument) for argument in command]
        return [*filled, *(str(each) for pair in added for each in pair)]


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
    moves_snapshot: bool = False  # To where this block begins.
    # "train" goes from the snapshot at a fixed learning rate, "continued" goes on as the job would,
    # and "held" leaves the weights as they are. `first_batch` chooses their batches and draws.
    replay: Literal["train", "continued", "held"] | None = None
    first_batch: int = 0
    held_examples: int = 0  # So many are kept out of training, and a "held" block gets those.
    variables: dict[str, list[str]] = {}  # By file: the dotted names to read at the block's end.
    fingerprints: bool = False
    takes_turns: bool = False  # With another job, so all its processes are then suspended.


class Protection(msgspec.Struct):
    scratch: str
    overlaid: list[str]
    divert: bool
    allowed_hosts: Sequence[tuple[str | None, int | None]]
    is_supervised: bool  # Whether the supervisor judges each connection.
    shared_entries: list[str]  # The user's, in /dev/shm, unless that is overlaid.
    revised_folder: str | None = None  # Whose modules are to be imported from the scratch copy.


class Plan(msgspec.Struct):
    fixes: dict[str, str]
    loader: LoaderIdentity | None = None
    trial: Block | None = None  # The first. The others come as files.
    protection: Protection | None = None
    online: list[str] | None = None  # Under `run --auto`: the fixes that it may order.
    sources: dict[str, str] = {}  # By a file's real path: the text to run in its place.
    ports: dict[int, int] = {}  # Free ones, for those that a job beside it listens on.
    full_precision: bool = False  # Holds 16-bit arithmetic and TF32 off.
