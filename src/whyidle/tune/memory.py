"""How much larger a batch the memory has room for."""

import psutil

from whyidle.tune.examination import Examination
from whyidle.tune.measurement import Measurement

# The rest of a GPU is left for evaluation, and for the allocator's fragments.
USABLE_SHARE = 0.8


def most_batch_ratio(examined: Examination, run: Measurement) -> float:
    """Return by how much the batches of this block could grow, were each as long as the longest."""
    memory_bytes, peak_bytes = examined.run.settings.memory_bytes, run.result.peak_bytes
    if not (
        memory_bytes and run.result.memory_of == "gpu"
    ):  # The host would swap, or end another process.
        return (
            1 + psutil.virtual_memory().available / 2 / max(peak_bytes, 1) / run.result.world_size
        )
    lasting_bytes = run.result.allocated_bytes or 0  # Weights and the optimizer's state.
    growing_bytes = max(peak_bytes - lasting_bytes, 1) * _longest_over_usual(examined, run)
    return (USABLE_SHARE * memory_bytes - lasting_bytes) / growing_bytes


def _longest_over_usual(examined: Examination, run: Measurement) -> float:
    """Compare the longest padded length that the diagnosis met with the mean one of this block."""
    steps = examined.run.steps
    known = (steps.counted > 0) & (steps.positions > 0) & (steps.samples > 0)
    if not (known.any() and run.work.positions and run.work.samples):
        return 1
    longest = float((steps.positions[known] / steps.samples[known]).max())
    return max(longest * run.work.samples / run.work.positions, 1)
