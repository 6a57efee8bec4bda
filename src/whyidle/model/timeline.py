"""What a profiler saw of one process. Recordings store the kinds' numbers, so only ever append."""

from enum import IntEnum

import msgspec

from whyidle.model.columns import Ints, Table

MAIN_THREAD = 0


class HostKind(IntEnum):
    OPERATOR = 0
    RUNTIME = 1  # A call of the GPU's runtime that is none of the next five.
    LAUNCH = 2
    GRAPH_LAUNCH = 3
    COPY = 4
    SYNC = 5
    ALLOCATION = 6
    STEP = 7
    OPTIMIZER = 8
    INPUT = 9
    COMPILE = 10
    COLLECTIVE = 11
    ANNOTATION = 12


class DeviceKind(IntEnum):
    KERNEL = 0
    COPY = 1
    FILL = 2
    COLLECTIVE = 3


class HostEvents(Table):
    """Sorted by start, enclosing events first."""

    start_ns: Ints
    end_ns: Ints
    thread: Ints
    kind: Ints
    name: Ints  # Index into Timeline.names.
    shape: Ints  # Of the first input: an index into Timeline.shapes, or ABSENT.
    # An operator's first autograd node, or a node's own number, or ABSENT.
    sequence: Ints


class DeviceEvents(Table):
    """Sorted by start."""

    start_ns: Ints
    end_ns: Ints
    device: Ints
    stream: Ints
    kind: Ints
    name: Ints
    launch: Ints  # Index of the host event that launched it, or ABSENT.


class Lines(Table):
    """The main thread's stack from each time until the next."""

    start_ns: Ints
    stack: Ints


class Modules(msgspec.Struct):
    names: list[str]
    kinds: list[str]
    start_ns: Ints
    running: Ints  # From each time until the next: an index into `names`, or ABSENT.
    recomputed_ns: list[int] = []  # When a backward pass called a module, as checkpointing does.


class Gpu(msgspec.Struct):
    index: int
    name: str | None = None
    capability: tuple[int, int] | None = None


class Timeline(msgspec.Struct):
    names: list[str]
    shapes: list[list[int]]
    input_elements: list[int]  # For each of `shapes`, in all the inputs of such an operator.
    host: HostEvents
    device: DeviceEvents
    lines: Lines
    gpus: list[Gpu]
    out_of_memory_events: int = 0
    # A graph runtime's many threads count as the main one, but for operations that
    # compute on the CPU: those have one more than the number of their CPU device.
    graph_runtime: bool = False
    slowest_stage: int | None = None  # Of tf.data: an index into Settings.input_stages_at.
    modules: Modules | None = None
    input_shapes: list[list[list[int]]] = []  # For each of `shapes`, those of its first inputs.
