"""What a job under `compare` says of its steps' values. The probe writes these by position."""

from typing import NamedTuple

import msgspec


class Sketch(NamedTuple):
    """Sums over some values of each row of an array."""

    name: str
    shape: tuple[int, ...]
    total: float
    squares: float
    projection: float


class StepPrint(NamedTuple):
    number: int  # Of the last step of a call.
    samples: int
    loss: float | None
    draws: int  # A checksum of the global random generators.
    options: dict[str, float]  # The optimizer's.


class Arrays(NamedTuple):
    step: int  # That a batch was fetched in, or that an output came after.
    sketches: list[Sketch]


class Weights(NamedTuple):
    """Some values of one tensor."""

    shape: tuple[int, ...]
    has_16_bits: bool
    values: list[float]


class Fingerprints(msgspec.Struct):
    """Of one block on one rank. The weights are those at its end."""

    steps: list[StepPrint]
    batches: list[Arrays]
    outputs: list[Arrays]
    weights_checksum: int | None
    mixes_precision: bool  # Whether the job asks for autocast or TF32.
    has_16_bits: bool
    weights: list[Weights] = []  # In the first blocks only, as are the files.
    files: list[str] = []
