"""Everything that was observed, before any judgement. Live jobs and files both become this."""

from enum import IntEnum

import msgspec

from whyidle.model.columns import ABSENT, Ints, Table
from whyidle.model.control import Control
from whyidle.model.sensors import Machine
from whyidle.model.stacks import Frame, Stacks
from whyidle.model.timeline import Timeline
from whyidle.model.trial import FixState


class Phase(IntEnum):
    """How far the probe disturbed a step."""

    PLAIN = 0
    TRACED = 1
    PROFILED = 2
    RECOVERING = 3
    PARTIAL = 4  # Counted, but its end was not seen.


class Steps(Table):
    start_ns: Ints
    end_ns: Ints
    phase: Ints
    counted: Ints  # 0 if the step was only timed, so that the next four mean nothing.
    samples: Ints  # This and the next two are ABSENT where they could not be counted.
    tokens: Ints
    positions: Ints  # Tokens with their padding.
    backward_passes: Ints
    input_ns: Ints
    gc_ns: Ints


class Spans(Table):
    """What hooks timed."""

    cause: Ints
    start_ns: Ints
    end_ns: Ints
    own_ns: Ints  # Without the spans inside it.
    stack: Ints


class Samples(Table):
    at_ns: Ints
    weight_ns: Ints  # The time that this sample stands for.
    cpu_ns: Ints  # How much of that the thread ran, or ABSENT.
    delay_ns: Ints  # How long the sampler had to wait for the GIL.
    stack: Ints
    timed: Ints  # 1 if a hook was timing the thread; in a worker, if it was building a batch.
    # It is 2 if a graph runtime was at work.
    close: Ints  # 1 if taken often enough, and fairly enough, to see short stretches of Python.


class HostSamples(Table):
    """Running totals over the job's own process tree."""

    at_ns: Ints
    cpu_ns: Ints
    runnable_ns: Ints  # Time that its threads were ready to run and had no core.
    active_threads: Ints  # Those that ran since the last sample.
    in_disk_wait: Ints  # Processes that were blocked on a disk at that moment.
    read_bytes: Ints  # From disks; ABSENT for another user's processes.
    io_wait_ns: Ints
    major_faults: Ints
    swap_bytes: Ints  # At that moment, or ABSENT.


class ThreadLoad(msgspec.Struct):
    pid: int
    thread: int
    cores: float


class Loader(msgspec.Struct):
    workers: int
    persistent: bool
    streams: bool
    workers_settable: bool
    built_at: int
    used_at: int
    batch_size: int | None = None
    batch_bytes: int | None = None  # Of its first batch.
    picture_pixels: int | None = None  # In each sample of that.
    at_ns: int = 0  # When it was first seen.
    pins: bool = False
    stacks_samples: bool = True  # Or else its dataset gives whole batches.
    start_method: str = "fork"  # multiprocessing's, for workers that are given no other.

    @property
    def needs_fork(self) -> bool:
        """Whether its first workers would run the script again, as they do from Python 3.14."""
        return not self.workers and self.start_method == "forkserver"


class SlowLayer(msgspec.Struct):
    """A recurrent layer whose settings rule out cuDNN."""

    name: str
    kind: str
    settings: list[str]
    built_at: int


class Settings(msgspec.Struct):
    framework: str | None = None
    device: str | None = None
    device_name: str | None = None
    device_uuid: str | None = None
    gpu_build: bool = True
    cuda_build: str | None = None
    visible_devices: str | None = None
    threads: int | None = None
    threads_at: int = ABSENT
    anomaly_detection: bool = False
    anomaly_detection_at: int = ABSENT
    launch_blocking: bool = False
    data_parallel_gpus: int = 0
    data_parallel_at: int = ABSENT
    allocator_retries: int | None = None
    reserved_bytes: int | None = None
    memory_bytes: int | None = None
    has_whyidle: bool = False  # Whether the job's own Python can import it.
    compiled: bool = False
    failed_guard: str | None = None  # Of the latest recompilation.
    optimizer: str | None = None  # The name of its class.
    fused_optimizer: bool = False
    checkpointing: bool = False  # Of gradients, by a flag on the model.
    unfused_attention: bool = False  # In a model that has a fused form of it.
    heeds_masks: bool = False  # Whether the model is known to ignore masked positions.
    inference: bool = False  # A step is then a call of the model.
    generates: bool = False  # And each gives a token for every sequence.
    # The rest is of graph runtimes, and of trainers that compile and fit a model.
    graph_runtime: bool = False
    devices: list[str] = []  # If the process trains on several.
    compiles_step: bool = True
    debug_switch: str | None = None
    debug_switch_at: int = ABSENT
    input_kind: str | None = None
    input_in_graph: bool = False  # So that only a profiler window can time it.
    input_stages_at: list[int] = []  # Those that run a function, from the consumer on.
    has_serial_map: bool = False
    prefetches: bool | None = None
    trainer: str | None = None  # A library on top of the framework that runs the loop.
    compiled_at: int = ABSENT
    steps_per_execution: int | None = None
    can_group_steps: bool = False
    jit_compile: bool = False
    slow_layers: list[SlowLayer] = []
    unaligned_sizes: list[str] = []

    @property
    def trainers(self) -> list[str]:
        """What runs the loop, and then the framework beneath it."""
        return [*filter(None, [self.trainer]), (self.framework or "").partition(" ")[0]]


class Reading(msgspec.Struct):
    at_ns: int
    settings: Settings


class DeviceEnds(Table):
    """When the GPU finished some of the steps."""

    host_end_ns: Ints  # Names the step.
    device_end_ns: Ints  # On a clock of its own.


class Rollouts(Table):
    """Turns of collecting experience. Each is also a span."""

    end_ns: Ints
    calls: Ints
    frames: Ints
    policy_ns: Ints


class Memory(Table):
    at_ns: Ints
    host_bytes: Ints
    device_bytes: Ints  # Zero if that is not known.


class Change(msgspec.Struct):
    at_ns: int
    what: str  # "model", "trained weights" or "batch size".


class Run(msgspec.Struct):
    """What the always-on hooks saw of one training process."""

    steps: Steps
    spans: Spans
    restarts: Spans  # The part of the input time that went on starting and ending workers' epochs.
    samples: Samples
    worker_samples: Samples  # Of loader workers, and of threads that the training thread awaited.
    worker_batch_ns: int | None  # The median time in which a worker builds a batch.
    loaders: list[Loader]
    readings: list[Reading]
    training_stacks: list[int]  # Where the model and the backward pass are called.
    feeding_stacks: list[int]  # Lines whose results are passed to the model.
    epoch_starts_ns: list[int] = []
    device_ends: DeviceEnds | None = None
    fixes: list[FixState] = []
    evaluation_loaders: list[Loader] = []
    evaluation_input: Spans | None = None  # The part of each evaluation that was in its loader.
    worker_cores: list[list[int]] = []  # Those that each worker may run on.
    decoded_pixels: int | None = None  # The median of the first few pictures.
    idle_workers: float = 0  # The share of a stream's workers that get no data.
    rollouts: Rollouts | None = None
    memory: Memory | None = None
    changes: list[Change] = []
    import_ns: int | None = None  # Before the first stack sample.
    controls: dict[str, Control] = {}  # By a fix's name, or its name=value.
    transform_lists: list[list[Frame]] = []  # In the user's source. A function is a class's name.
    judged: tuple[int, int] | None = None  # The steps of one phase. A stored run has none.

    @property
    def settings(self) -> Settings:
        return self.readings[-1].settings if self.readings else Settings()

    @property
    def validation_loader(self) -> Loader | None:
        """The latest loader that fed an evaluation or, before any has, the first that may."""
        used = [each for each in self.evaluation_loaders if each.used_at != ABSENT]
        return next(iter(used[-1:] or self.evaluation_loaders), None)


class Attached(msgspec.Struct):
    """Stacks of a training thread that was sampled from outside, evenly spaced in time."""

    pid: int
    start_ns: int
    end_ns: int
    samples: Ints
    worker_samples: Ints  # Of loader workers while they built a batch.
    workers: int = 0
    training_stacks: list[int] = []
    loops: dict[int, int] = {}  # By stack: a number for the batchable loop that it lies in.


class Process(msgspec.Struct):
    rank: int
    timeline: Timeline | None = None
    run: Run | None = None
    attached: Attached | None = None
    world_size: int | None = None
    job_key: str | None = None  # A checksum that the machines of one job share.
    python: str | None = None
    earlier_timelines: list[Timeline] = []  # Of a live run's earlier phases.


class Standstill(msgspec.Struct):
    """A process's last stack samples, from when no step ended and no hook ran."""

    pid: int
    samples: Samples
    rank: int | None = None
    worker_of: int | None = None  # The id of the process that it builds batches for.


class Job(msgspec.Struct):
    command: list[str]
    started_ns: int
    usable_cores: float
    host: HostSamples
    exit_code: int | None = None
    threads: list[ThreadLoad] = []  # The busiest few.
    opened_gpu: bool | None = None
    machine: Machine | None = None
    started_unix_ns: int = 0
    others_cpu_ns: list[int] = []  # Beside `host`: a running total, on the job's cores.


class Recording(msgspec.Struct):
    stacks: Stacks
    processes: list[Process]
    job: Job | None = None
    notes: list[str] = []
    # Why nothing can be said, if that is known before analysis.
    obstacle: str | None = None
    machine: Machine | None = None  # From text. A live job has its own.
    standstills: list[Standstill] = []
    other_trainings: list[list[Process]] = []  # That the command ran before or after this one.

    @property
    def sensors(self) -> Machine | None:
        return self.job.machine if self.job else self.machine

    @property
    def leading_run(self) -> Run | None:
        """The steps of the lowest rank, which stand for the job wherever one rank's must."""
        return self.processes[0].run if self.processes else None
