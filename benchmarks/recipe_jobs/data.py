"""Data that needs no download, and the line that each job ends with."""

import difflib
import inspect
import os
import pydoc
import tarfile
import time

import numpy as np

SEED = int(os.environ.get("SEED", "0"))
VALID = 3000


def text_windows(count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return bytes of Python's own source, to train on and to validate with."""
    source = " ".join("".join(map(inspect.getsource, (tarfile, pydoc, difflib, inspect))).split())
    codes = np.frombuffer(source.encode("ascii", "ignore"), np.uint8).astype(np.int64)
    rows = np.random.default_rng(0).permutation(
        codes[: len(codes) // width * width].reshape(-1, width)
    )
    return rows[VALID : VALID + count], rows[:VALID]


def table(count: int) -> tuple[np.ndarray, ...]:
    """Return rows and ten noisy classes from a random network, for training and for validation."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(count + VALID, 24)).astype("float32")
    scores = np.tanh(rows @ rng.normal(size=(24, 32)) / 3) @ rng.normal(size=(32, 10)) * 0.7
    labels = (scores + rng.gumbel(size=scores.shape)).argmax(1)
    return rows[VALID:], labels[VALID:], rows[:VALID], labels[:VALID]


def pictures(count: int) -> tuple[np.ndarray, ...]:
    """Return noisy, shifted copies of ten patterns with their classes, as `table` does."""
    rng = np.random.default_rng(0)
    patterns, labels = rng.normal(size=(10, 1, 8, 8)), rng.integers(10, size=count + VALID)
    shifts = rng.integers(-1, 2, size=(len(labels), 2))
    images = np.stack(
        [np.roll(patterns[n], by, (1, 2)) for n, by in zip(labels, shifts, strict=True)]
    )
    images = (images + 1.6 * rng.normal(size=images.shape)).astype("float32")
    return images[VALID:], labels[VALID:], images[:VALID], labels[:VALID]


def report(began_s: float, validate: object) -> None:
    took_s = time.perf_counter() - began_s
    print(f"\nresult {took_s:.3f} {float(validate()):.5f}")
