"""What a journal holds. Each line is a JSON list: the name of a record, and then its fields.

Times are on the monotonic clock. A `stack` is the number of a Stack, or -1.
"""

from typing import Any, Dict, List, NamedTuple, Optional


class Process(NamedTuple):
    role: str  # "trainer", "worker", or "starting" until its first step.
    pid: int
    parent_pid: int
    rank: Optional[int]
    world_size: Optional[int]
    job_key: str
    script: Optional[str]
    python: str
    folder: str
    standard_library: str
    framework_folders: List[str]


class Frame(NamedTuple):
    number: int
    file: str
    line: int
    function: str


class Stack(NamedTuple):
    number: int
    frames: List[int]  # Outermost first.


class Step(NamedTuple):
    inferred: int  # No optimizer announced it. The other fields are those of the model's Steps.
    start_ns: int
    end_ns: int
    phase: int
    counted: int
    samples: int
    tokens: int
    positions: int
    backward_passes: int
    input_ns: int
    gc_ns: int


class Drained(NamedTuple):
    at_ns: int  # When the device finished the latest step, which ends there instead.


class DeviceEnd(NamedTuple):
    host_end_ns: int
    device_end_ns: int


class Span(NamedTuple):
    cause: str  # Or "restart" or "evaluation input", for a part of another cause.
    start_ns: int
    end_ns: int
    own_ns: int
    stack: int


class Sample(NamedTuple):
    at_ns: int
    weight_ns: int
    cpu_ns: int
    delay_ns: int
    stack: int
    timed: int
    close: int


class HelperSample(Sample):
    """A sample of a thread that the training thread was waiting for."""


class WorkerBatch(NamedTuple):
    took_ns: int


class WorkerCores(NamedTuple):
    cores: List[int]  # That it may run on.


class Decoded(NamedTuple):
    pixels: int  # Of one picture.


class Imported(NamedTuple):
    took_ns: int  # In imports, until a framework's had ended.


class Memory(NamedTuple):
    at_ns: int
    host_bytes: int
    device_bytes: int


class Active(NamedTuple):
    at_ns: int  # A hook has run lately, although no step has ended.


class Change(NamedTuple):
    at_ns: int
    what: str  # "model", "trained weights" or "batch size".


class Rollout(NamedTuple):
    """Small calls without gradients, which a Span with the same end has timed as evaluation."""

    end_ns: int
    calls: int
    frames: int  # The rows that the policy was given.
    policy_ns: int


class Experience(NamedTuple):
    stack: int  # What the model is given there was later trained on.


class TrainingBegan(NamedTuple):
    at_ns: int  # The calls that were counted as steps until here were part of the start-up.


class Epoch(NamedTuple):
    start_ns: int


class TrainingCall(NamedTuple):
    stack: int
    takes_batch: bool  # A call of the model does, and one of the backward pass does not.


class Window(NamedTuple):
    folder: str  # Beside the journal. It holds the profiler's own files.
    opened_ns: int
    unix_offset_ns: int
    lines: List[int]  # A time and the stack that runs from then on, in turn.


class Modules(NamedTuple):
    names: List[str]
    kinds: List[str]
    log: List[int]  # A time and the place of the module that runs from then on, in turn.
    recomputed_ns: List[int]  # When a backward pass called a module.


class Configuration(NamedTuple):
    numbers: Dict[str, int]  # Hydra's, by key.


class FixState(NamedTuple):
    name: str
    value: str
    obstacle: Optional[str]  # Why it is not in force.
    gave_up: bool
    stack: int


class Settings(NamedTuple):
    at_ns: int
    fields: Dict[str, Any]  # Here and below: those of the model's type of the same name.


class Loader(NamedTuple):
    fields: Dict[str, Any]


class EvaluationLoader(Loader):
    pass


class BatchRead(Loader):
    pass


class BlockResult(Loader):
    pass


class Paused(NamedTuple):
    at_ns: int  # In a trial: an evaluation or a save has begun, so silence is no hang.


class NewDiagnosis(NamedTuple):
    at_ns: int  # A reader forgets the steps before it.


class Note(NamedTuple):
    text: str


class Stopped(NamedTuple):
    step: int  # The job waits here for the launcher to end it.
