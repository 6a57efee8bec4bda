"""TokenBatchSampler beside random batches and Hugging Face's LengthGroupedSampler.

The lengths are those of the sentences in Python's own documentation, or of the lines of a file.
The other two get the batch size that gives them as many steps.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from whyidle.feed import TokenBatchSampler

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from shared import text

RANKS, MAX_TOKENS, MANY = 8, 4096, 10_000_000


def token_steps(lengths: np.ndarray) -> list[tuple]:
    samplers = [TokenBatchSampler(lengths, MAX_TOKENS, rank, RANKS) for rank in range(RANKS)]
    return list(zip(*samplers, strict=True))


def fixed_steps(order: list[int], size: int) -> list[tuple]:
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    return list(zip(*(batches[rank::RANKS] for rank in range(RANKS)), strict=False))


def show(name: str, steps: list[tuple], lengths: np.ndarray) -> None:
    tokens = np.array([[lengths[batch].sum() for batch in step] for step in steps])
    positions = np.array([[len(batch) * lengths[batch].max() for batch in step] for step in steps])
    spread = np.mean(np.ptp(tokens, axis=1) / tokens.max(1))
    print(f"| {name} | {tokens.sum() / positions.sum():.1%} | {spread:.1%} | {positions.max():,} |")


def plan_many(lengths: np.ndarray, sides: int) -> None:
    many = np.random.default_rng(0).choice(lengths.astype(np.int32), (MANY, sides))
    started_s = time.perf_counter()
    next(iter(TokenBatchSampler(many, MAX_TOKENS, 0, RANKS)))
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{MANY:,} examples of {sides} sides: {time.perf_counter() - started_s:.1f} s, "
        f"{peak_mib:.0f} MiB"
    )


def main() -> None:
    own = [each for each in sys.argv[1:] if not each.startswith("--")]
    lines = text.read_lines(Path(own[0])) if own else text.built_in_lines()
    lengths = np.array([len(text.words(line)) for line in lines])
    for sides in (1, 2):
        if f"--sides={sides}" in sys.argv:
            return plan_many(lengths, sides)
    from transformers.trainer_pt_utils import LengthGroupedSampler

    print(
        f"{len(lengths):,} sentences\n| Batches | Real tokens | Ranks differ by | Most positions |"
    )
    ours = token_steps(lengths)
    size = len(lengths) // (RANKS * len(ours))
    show("TokenBatchSampler", ours, lengths)
    grouped = LengthGroupedSampler(size, lengths=lengths.tolist())
    show("LengthGroupedSampler", fixed_steps(list(grouped), size), lengths)
    show("Random", fixed_steps(np.random.default_rng(0).permutation(len(lengths)), size), lengths)
    for sides in (1, 2):  # In a process of its own, whose memory is the planning's.
        subprocess.run([sys.executable, __file__, *own, f"--sides={sides}"], check=True)
    return None


if __name__ == "__main__":
    main()
