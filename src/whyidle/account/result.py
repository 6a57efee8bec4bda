"""What accounting hands to the rules."""

from collections import Counter
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Floats, Ints, Mask
from whyidle.model.ledger import Ledger
from whyidle.model.recording import Process
from whyidle.model.report import Throughput
from whyidle.model.timeline import DeviceEvents, HostEvents

LineWeights = dict[int, float]  # By stack. Only the proportions mean anything.


@dataclass(frozen=True)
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

    def owners(self) -> Ints:
        """For each autograd node, the last operator that began at or before its number."""
        numbered = np.flatnonzero(self.events.sequence != ABSENT)
        place = np.searchsorted(self.events.sequence[numbered], self.backward.sequence, "right")
        return np.where(
            self.backward.sequence == ABSENT, ABSENT, np.append(ABSENT, numbered)[place]
        )

    def differentiated_stacks(self) -> set[int]:
        """These are part of the training, whatever they are called."""
        return {self.stacks[row] for row in set(self.owners().tolist()) - {ABSENT}}


@dataclass(frozen=True)
class RankStep:
    """One profiled step of a rank."""

    lengths_ns: Ints  # Of its collectives, in order.
    causes_ns: dict[Cause, int]


@dataclass(frozen=True)
class Pace:
    """Each step of a watched rank."""

    steady: Mask
    held_ns: dict[Cause, Floats]  # What hooks timed, as far as the device waited for it.
    work: Ints  # Token positions or samples, or ABSENT.
    running_share: float | None  # How much of the whole run the training thread was on a core.


@dataclass
class Drift:
    first_ns: float  # A step at the start,
    last_ns: float  # and at the end.
    steps: int  # Between those two.
    lines: LineWeights  # Those that grew. If all grew alike, there are none.
    share: float = 0  # Of the whole run, in those lines.
    last_share: float = 0
    cause: Cause | None = None  # That holds them, unless they are the training itself.


@dataclass(frozen=True)
class Profile:
    """What a profiler saw of one device. Without one, it is empty."""

    track: Track | None = None  # The device's causes over time.
    host_track: Track | None = None  # Beside a GPU: what the launching threads were doing.
    work: DeviceEvents | None = None
    doubts: tuple[str, ...] = ()  # Reasons not to state the idle share as fact.
    device_name: str | None = None
    activity_ns: int | None = None
    activity_span_ns: int | None = None
    judged_ns: tuple[int, int] = (0, 0)
    steps: int = 0  # In the time that is judged.
    operators: Operators | None = None
    rank_steps: dict[int, RankStep] = field(default_factory=dict)  # By the step's number.


@dataclass(frozen=True, eq=False)
class Account:
    """One device of one process."""

    process: Process
    device: str
    throughput: Throughput
    name: str | None = None
    ledger: Ledger | None = None
    obstacle: str | None = None  # Why the device cannot be judged.
    lines: dict[Cause, LineWeights] = field(default_factory=dict)
    profile: Profile = field(default_factory=Profile)
    notes: tuple[str, ...] = ()
    steady: Mask | None = None  # Which of a live run's steps the ledger covers.
    steps_ns: Ints | None = None  # How long each steady step took.
    pace: Pace | None = None
    drift: Drift | None = None
    is_sampled: bool = False  # Known only from stack samples.
    leading_size: int | None = None  # Kept by `without_events`.

    @property
    def on_gpu(self) -> bool:
        return not self.device.startswith("cpu")

    @property
    def profiled(self) -> bool:
        """Whether the device's own work was seen. If not, the ledger holds host time alone."""
        return self.profile.track is not None and not self.is_sampled

    def share(self, *causes: Cause) -> float:
        return self.ledger.share(*causes) if self.ledger else 0

    def usual_leading_size(self) -> int | None:
        """Activations, unlike weights, mostly have the batch as their first of several axes."""
        timeline, operators = self.process.timeline, self.profile.operators
        if timeline is None or operators is None:
            return self.leading_size
        numbers = np.unique(operators.events.shape)
        # The optimizer's operators work on weights, and each distinct activation counts once.
        shapes = {tuple(timeline.shapes[number]) for number in numbers[numbers >= 0].tolist()}
        sizes = Counter(shape[0] for shape in shapes if len(shape) >= 2)
        return sizes.most_common(1)[0][0] if sizes else None

    def without_events(self) -> "Account":
        """For when its own rules have run. What comparing it with other ranks takes, stays."""
        process = msgspec.structs.replace(self.process, timeline=None, run=None, attached=None)
        track = self.profile.track and Track.constant(ABSENT)
        profile = replace(self.profile, track=track, host_track=None, work=None, operators=None)
        size = self.usual_leading_size()
        return replace(self, process=process, profile=profile, lines={}, leading_size=size)
