"""What accounting hands to the rules."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec
import numpy as np

from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import Floats, Ints, Mask
from whyidle.model.ledger import Ledger
from whyidle.model.recording import Process
from whyidle.model.report import Throughput
from whyidle.model.timeline import DeviceEvents, HostEvents

LineWeights = dict[int, float]  # By stack. Only the proportions mean anything.


@dataclass
class Operators:
    """The outermost operators of some steps, each with the line that called it."""

    events: HostEvents
    stacks: list[int]
    backward: HostEvents  # The autograd nodes that ran in the same steps.
    steps: int | None
    samples: int | None = None  # In those steps together; likewise the next three.
    tokens: int | None = None
    positions: int | None = None
    backward_passes: int | None = None


@dataclass
class Meeting:
    """One profiled step of a rank."""

    lengths_ns: Ints  # Of its collectives, in order.
    causes_ns: dict[Cause, int]


@dataclass
class Pace:
    """Each step of a watched rank."""

    steady: Mask
    held_ns: dict[Cause, Floats]  # What hooks timed, as far as the device waited for it.
    work: Ints  # Token positions or samples, or ABSENT.
    running_share: float | None  # How much of the whole run the training thread was on a core.


@dataclass
class Account:
    """One device of one process."""

    process: Process
    device: str
    throughput: Throughput
    name: str | None = None
    activity_ns: int | None = None
    activity_span_ns: int | None = None
    ledger: Ledger | None = None
    # Whether the device's own work was seen. If not, the ledger holds host time alone.
    profiled: bool = False
    lines: dict[Cause, LineWeights] = field(default_factory=dict)
    operators: Operators | None = None
    work: DeviceEvents | None = None  # In the stretch that was judged.
    track: Track | None = None
    judged_ns: tuple[int, int] = (0, 0)
    steady: Mask | None = None  # Which of a live run's steps the ledger covers.
    steps_ns: Ints | None = None  # How long each steady step took.
    utilization: float | None = None  # By the driver's readings.
    notes: list[str] = field(default_factory=list)
    # Reasons not to state the idle share as fact.
    doubts: list[str] = field(default_factory=list)
    # Why there is no ledger.
    obstacle: str | None = None
    host_track: Track | None = None  # What the launching threads were doing.
    window_steps: int = 0
    meetings: dict[int, Meeting] = field(default_factory=dict)  # By the step's number.
    pace: Pace | None = None
    leading_size: int | None = None  # Kept by `drop_events`.
    is_sampled: bool = False

    def usual_leading_size(self) -> int | None:
        """Activations, unlike weights, mostly have the batch as their first of several axes."""
        timeline = self.process.timeline
        if timeline is None or self.operators is None:
            return self.leading_size
        numbers = np.unique(self.operators.events.shape)
        # The optimizer's operators work on weights, and each distinct activation counts once.
        shapes = {tuple(timeline.shapes[number]) for number in numbers[numbers >= 0].tolist()}
        sizes = Counter(shape[0] for shape in shapes if len(shape) >= 2)
        return sizes.most_common(1)[0][0] if sizes else None

    def drop_events(self) -> None:
        """Once its own rules have run. What comparing it with other ranks takes, stays."""
        self.leading_size = self.usual_leading_size()
        self.process = msgspec.structs.replace(self.process, timeline=None, run=None, spied=None)
        self.operators = self.work = self.track = self.host_track = None
        self.lines = {}

    @property
    def on_gpu(self) -> bool:
        return not self.device.startswith("cpu")
