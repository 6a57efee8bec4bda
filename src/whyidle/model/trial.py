"""What a job with fixes, or in a trial, says of itself beyond its times."""

import msgspec

from whyidle.model.plan import LoaderIdentity


class FixState(msgspec.Struct):
    """As it was last read back."""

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
    persistent: bool = False
    epoch_batches: int | None = None
    fixed_epoch_batches: int | None = None  # As `steps_per_epoch` sets it.


class BatchRead(msgspec.Struct):
    """One batch, as the process that built it saw it."""

    dataset: str
    examples: int | None
    worker: int | None
    pid: int
    asked_for_id: bool
    shares_file: bool
    samples: list[tuple[int, int]] | None = None  # Keys and checksums of a few.
    seed: int | None = None  # If it drew from a global random generator.
    own_generator: int | None = None  # The state of the dataset's own, if it drew from that.


class TrialFacts(msgspec.Struct):
    warm_up_steps: int
    stopped: bool  # Or else the job ended by itself.
    peak_bytes: int
    batches: list[int]  # Checksums.
    losses: list[str | None]  # One a step, as text, since JSON has no NaN.
    draws: bool  # Whether it took random numbers that parallel input would take in another order.
    loader: TrainingLoader | None = None
    reads: list[BatchRead] = []  # Of that loader.
    drained_batches: int = 0  # That workers had built before the timed steps began.
    dataset_changes: bool = False
    weights_moved: bool | None = None
    weights_checksum: int | None = None
