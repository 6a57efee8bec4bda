"""All the fingerprints of one rank in one start, and how far apart two of them are."""

import math
from dataclasses import dataclass, field

import numpy as np

from whyidle.model.fingerprints import Arrays, Sketch, StepPrint, Weights
from whyidle.model.trial import BlockResult

FEWEST_MOVED_VALUES = 8
# What storing a weight may round away, for 32 bits and for 16.
STORAGE_ERRORS = (5e-7, 2e-2)


@dataclass
class History:
    steps: dict[int, StepPrint] = field(default_factory=dict)
    batches: list[Arrays] = field(default_factory=list)
    outputs: list[Arrays] = field(default_factory=list)
    # By the step, and whether the job had ended: it may load its best weights by then.
    checksums: dict[tuple[int, bool], int] = field(default_factory=dict)
    weights: dict[int, list[Weights]] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)
    holds_full_precision: bool = False  # Whether its autocast and TF32 were held off.
    has_low_precision: bool = False
    has_ended: bool = False
    is_inference: bool = False

    def add(self, result: BlockResult) -> None:
        if (block := result.fingerprints) is None:
            return
        self.steps |= {each.number: each for each in block.steps}
        self.batches += (each for each in block.batches if each.sketches)
        # Before the first step, a call of the model may be that step's own.
        self.outputs += (n for n in block.outputs if n.sketches and (n.step or result.inference))
        self.files.update(block.files)
        is_mixed = block.mixes_precision and not self.holds_full_precision
        self.has_low_precision |= is_mixed or block.has_16_bits
        self.is_inference = result.inference
        if block.weights_checksum is not None and not result.inference:
            self.checksums[result.steps_so_far, result.ended] = block.weights_checksum
            if block.weights and not result.ended:
                self.weights[result.steps_so_far] = block.weights

    @property
    def last_step(self) -> int:
        return max(self.steps, default=0)

    @property
    def losses(self) -> dict[int, float]:
        return {number: each.loss for number, each in self.steps.items() if each.loss is not None}


def content_gap(old: Sketch, new: Sketch) -> float:
    """Return how far apart two arrays' values are in any order, as a share of their size."""
    squares = max(old.squares, new.squares) or 1
    total = abs(old.total - new.total) / math.sqrt(squares * max(math.prod(old.shape), 1))
    return max(total, abs(old.squares - new.squares) / squares / 2)


def gap(old: Sketch, new: Sketch) -> float:
    """Return how far apart two arrays are, as a share of their size."""
    if old.shape != new.shape:
        return math.inf
    size = math.sqrt(max(old.squares, new.squares)) or 1
    return max(content_gap(old, new), abs(old.projection - new.projection) / size)


def joined(sketches: list[Sketch]) -> Sketch:
    """Return the sketch of several arrays' rows together, without their order."""
    rows = sum(each.shape[0] if each.shape else 1 for each in sketches)
    total, squares = (
        sum(getattr(each, name) for each in sketches) for name in ("total", "squares")
    )
    return Sketch(sketches[0].name, (rows, *sketches[0].shape[1:]), total, squares, 0)


def update_gap(old: History, new: History) -> tuple[int, float] | None:
    """Return an early step, and how differently the weights had moved by then.

    It is the median within a matrix, and the largest of those. Vectors are left out: a bias before
    a normalisation has only rounding for a gradient, which Adam turns into full-sized steps.
    """
    steps = sorted(old.weights.keys() & new.weights.keys())
    rows = [each.weights[step] for each in (old, new) for step in (steps[:1] + steps[1:][-1:])]
    if len(rows) < 4 or len({tuple(each.shape for each in row) for row in rows}) > 1:
        return None
    gaps = []
    for tensors in (each for each in zip(*rows, strict=True) if len(each[0].shape) > 1):
        first, last, own_first, own_last = (np.array(each.values) for each in tensors)
        if np.median(abs(first - own_first)) > 0.5 * np.median(abs(first)):
            return None  # Other tensors, or the same in another order.
        moves = np.maximum(abs(last - first), abs(own_last - own_first))
        stored = STORAGE_ERRORS[any(each.has_16_bits for each in tensors)] * abs(last)
        excess = np.maximum(abs(last - first - own_last + own_first) - stored, 0)
        if np.count_nonzero(moves) >= FEWEST_MOVED_VALUES:
            gaps.append(float(np.median(excess[moves > 0] / moves[moves > 0])))
    return (steps[-1], max(gaps)) if gaps else None
