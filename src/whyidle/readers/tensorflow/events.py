"""What all of TensorFlow's and JAX's formats come down to."""

from dataclasses import dataclass, field

import msgspec

from whyidle.model.timeline import Gpu


class Event(msgspec.Struct, gc=False):
    name: str
    start_ns: int
    end_ns: int
    correlation: int | str | None = None  # Shared by a launch and what it launched.
    # Which CPU device ran it, if it is one of XLA's or of a session's operations.
    cpu: int | None = None
    is_step: bool = False


@dataclass
class Line:
    name: str
    gpu: int | None  # A thread of the host has none.
    events: list[Event] = field(default_factory=list)
    is_thread: bool = True  # A session's trace has a line for each device instead.


@dataclass
class Profile:
    lines: list[Line]
    gpus: list[Gpu] = field(default_factory=list)
