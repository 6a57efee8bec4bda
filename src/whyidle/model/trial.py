"""What a job with fixes, or in a trial, says of itself beyond its times."""

from typing import Literal

import msgspec

from whyidle.model.fingerprints import Fingerprints
from whyidle.model.plan import LoaderIdentity


class FixState(msgspec.Struct):
    """A fix, as it was last read back from the job."""

    name: str
    value: str
    obstacle: str | None  # Why it is not in force.
    gave_up: bool
    stack: int  # The line that an edit by hand would change.

    def describe(self, label: str) -> str:
        return f"{label} {'' if self.gave_up else 'had no effect: '}{self.obstacle}"


class TrainingLoader(msgspec.Struct):
    """A loader, or what a trainer was given to fit."""

    workers: int
    streams: bool
    batch_size: int | None
    examples: int | None
    identity: LoaderIdentity | None = None
    prefetch: int | None = None
    persistent: bool = False
    epoch_batches: int | None = None
    fixed_epoch_batches: int | None = None  # As `steps_per_epoch` sets it.
    epochs: int | None = None  # That `fit` was given.


class BatchRead(msgspec.Struct):
    """One batch, as the process that built it saw it."""

    check: int
    dataset: str
    examples: int | None
    worker: int | None
    pid: int
    asked_for_id: bool
    shares_file: bool
    samples: list[tuple[int, int]] | None = None  # Keys and checksums of a few.
    seed: int | None = None  # If it drew from a global random generator.
    own_generator: int | None = None  # The state of the dataset's own, if it drew from that.


class Totals(msgspec.Struct):
    """Times and counts over some steps. Only long collections are among them."""

    calls: int = 0
    steps: int = 0
    input_ns: int = 0
    restart_ns: int = 0  # The part of that which went on starting and ending workers' epochs.
    evaluation_ns: int = 0
    evaluation_count: int = 0
    checkpoint_ns: int = 0
    compile_ns: int = 0
    compile_count: int = 0
    gc_ns: int = 0
    gc_count: int = 0
    epoch_count: int = 0  # That began, after the first.
    # These three are of the training thread, in a turn. The first is its wait for a core.
    runnable_ns: int = 0
    system_ns: int = 0
    page_faults: int = 0
    probe_ns: int = 0  # That keeping fingerprints took.

    def plus(self, *others: "Totals") -> "Totals":
        return Totals(*map(sum, zip(*map(msgspec.structs.astuple, (self, *others)), strict=True)))


class Checked(msgspec.Struct):
    """What the checks kept of a replay's timed steps, or of all the steps of any other block."""

    batches: list[int | None] = []  # Checksums, for those whose values could be read.
    losses: list[str | None] = []  # One a step, as text, since JSON has no NaN.
    # Of a job that trains nothing: a few values of each row, by a checksum of its input.
    outputs: list[tuple[int, list[str]]] = []
    sizes: list[tuple[int, int, int]] = []  # Each step's samples, tokens and backward passes.
    # Whether it took random numbers that another way of reading would take in another order.
    draws: bool = False
    rewound: bool = False  # Whether it began at the snapshot.
    reads: list[BatchRead] = []  # Of the training loader.
    weights_moved: bool | None = None
    weights_checksum: int | None = None
    rates: list[float] = []  # For each call: the learning rates that the job set, summed.
    is_set_aside: bool = False  # Whether the losses are of the same examples in every start.


class FrameValues(msgspec.Struct):
    """What a frame of the training thread held at a block's end, by dotted names."""

    file: str
    line: int
    numbers: dict[str, int | float]
    loader_lengths: dict[str, int]


class BlockResult(msgspec.Struct):
    """What one rank reports of a block."""

    number: int
    world_size: int
    calls_so_far: int
    took_ns: int
    timed: Totals
    whole: Totals  # With the settling steps, but for those of start-up.
    graph_runtime: bool
    fixes: list[FixState]
    rank: int = 0
    steps_so_far: int = 0
    inference: bool = False
    ended: bool = False  # By itself, before the block did.
    peak_bytes: int = 0
    memory_of: Literal["gpu", "process"] = "process"  # That peak.
    loader: TrainingLoader | None = None
    unswitchable: list[str] = []
    samples: float = 0  # This and the next two are for a step, and zero if they were not counted.
    tokens: float = 0
    positions: float = 0
    checked: Checked | None = None
    fingerprints: Fingerprints | None = None
    batches_per_step: int = 1
    drained_batches: int = 0  # That workers had built before the timed steps began.
    restart_ns: int = 0  # What this loader last took to start and end an epoch.
    cuts_epochs: bool = False  # So that the job no longer meets its pauses as often as it would.
    profiler_lingers: bool = False
    cache_capacity: float | None = None  # In examples. Only a sandboxed job gives it.
    storing_ns: int = 0  # That it takes to put one of them in the cache.
    allocated_bytes: int | None = None  # On the GPU, at the block's end.
    scheduler_steps: int = 0  # So far, of the learning rate's scheduler that has made the most.
    frames: list[FrameValues] = []  # Innermost first.
    given_flags: list[str] = []
