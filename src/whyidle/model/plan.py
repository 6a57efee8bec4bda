"""What the probe is asked to do beyond watching. It reads these fields by name."""

import msgspec


class LoaderIdentity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Tells the training loader from the others as it is built."""

    dataset: str  # The name of its class.
    line: str  # The text of the line that builds the loader.
    shuffled: bool


class Stretch(msgspec.Struct, frozen=True):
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
    trial: Stretch | None = None
    protection: Protection | None = None
