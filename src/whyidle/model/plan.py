"""What the probe is asked to do beyond watching. It reads these fields by name."""

import re
from collections.abc import Sequence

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


class TimedSteps(msgspec.Struct, frozen=True):
    """The timed part of a trial. It ends once every `least` is reached, or at `most_s`."""

    warm_up_steps: int
    least_steps: int
    most_s: float
    least_samples: int = 0
    least_s: float = 0
    check_data: bool = False
    diagnose: bool = False


class Protection(msgspec.Struct):
    scratch: str
    overlaid: list[str]
    divert: bool
    allowed_hosts: list[str]


class Plan(msgspec.Struct):
    fixes: dict[str, str]
    loader: LoaderIdentity | None = None
    trial: TimedSteps | None = None
    protection: Protection | None = None
