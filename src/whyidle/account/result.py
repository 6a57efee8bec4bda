"""What accounting hands to the rules."""

from dataclasses import dataclass, field

from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import Ints, Mask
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
    # By the driver's readings. Host time beyond this was hidden behind a busy GPU.
    most_idle_share: float = 1
    notes: list[str] = field(default_factory=list)
    # Reasons not to state the idle share as fact.
    doubts: list[str] = field(default_factory=list)
    # Why there is no ledger.
    obstacle: str | None = None

    @property
    def on_gpu(self) -> bool:
        return not self.device.startswith("cpu")
