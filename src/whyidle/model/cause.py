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
