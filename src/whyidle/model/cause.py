from enum import IntEnum


class Cause(IntEnum):
    """Where a device's time can go. Recordings store the numbers, so only ever append."""

    COMPUTE = 0
    COPY = 1
    COMMUNICATION = 2
    INPUT = 3
    SYNC = 4
    ALLOCATOR = 5
    DISPATCH = 6
    PYTHON = 7
    COMPILE = 8
    CHECKPOINT = 9
    EVALUATION = 10
    LOGGING = 11
    GC = 12
    QUEUED = 13
    UNEXPLAINED = 14
    ROLLOUT = 15

    @property
    def label(self) -> str:
        return self.name.lower()


WORKING = (Cause.COMPUTE, Cause.COPY, Cause.COMMUNICATION)

MEANINGS = {
    "compute": "the model's arithmetic",
    "copy": "copying to or from the GPU",
    "communication": "exchanging data with other ranks",
    "input": "waiting for the next batch",
    "sync": "idle after CPU–GPU synchronisation",
    "allocator": "allocating or freeing GPU memory",
    "dispatch": "the CPU launching operators",
    "python": "Python code between operators",
    "compile": "compiling",
    "checkpoint": "saving checkpoints",
    "evaluation": "evaluating the model",
    "logging": "logging and progress bars",
    "gc": "Python's garbage collector",
    "queued": "a kernel launched, but not yet started",
    "unexplained": "not seen by any measurement",
    "rollout": "collecting experience",
}
