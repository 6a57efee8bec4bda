"""Checks the sampler's arguments, and says which is wrong."""

import operator
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whyidle.probe.fixes.token_batches import Budget

TooLong = Literal["error", "alone", "skip"]
Lengths = NDArray[np.int32]
LONGEST = 2**30


def whole(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def budget_of(
    max_tokens: int, max_examples: int | None, multiple: int, boundaries: Sequence[int] | None
) -> Budget:
    edges = {
        whole("each of boundaries", each, 1) for each in (() if boundaries is None else boundaries)
    }
    return Budget(
        whole("max_tokens", max_tokens, 1),
        None if max_examples is None else whole("max_examples", max_examples, 1),
        whole("pad_to_multiple", multiple, 1),
        sorted(edges),
    )


def place_among_ranks(rank: int | None, num_replicas: int | None) -> tuple[int, int]:
    """From torch.distributed if it is running, or else from torchrun's variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
    else:
        found = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    count = whole("num_replicas", found[1] if num_replicas is None else num_replicas, 1)
    if rank is None and count not in (1, found[1]):
        raise ValueError(f"Give rank too: num_replicas is {count}, but no such group is running.")
    own = whole("rank", found[0] % count if rank is None else rank, 0)
    if own >= count:
        raise ValueError(f"rank must be below num_replicas, which is {count}, not {own}.")
    return own, count


def lengths_of(lengths: ArrayLike, target_lengths: ArrayLike | None = None) -> Lengths:
    """A row for each example, and a column for each side."""
    source = _numbers("lengths", lengths)
    if target_lengths is None:
        if source.ndim == 2 and source.shape[1] <= 2:
            return source
        sides = [source]
    else:
        sides = [source, _numbers("target_lengths", target_lengths)]
    if any(side.ndim != 1 for side in sides):
        raise ValueError(
            "Give one length, or one pair of source and target lengths, for each example, not "
            f"an array of shape {max((side.shape for side in sides), key=len)}."
        )
    if len(sides[0]) != len(sides[-1]):
        raise ValueError(f"There are {len(source):,} lengths but {len(sides[1]):,} target_lengths.")
    return np.column_stack(sides)


def _numbers(name: str, given: ArrayLike) -> Lengths:
    try:
        values = np.asarray(list(given) if hasattr(given, "__next__") else given)  # type: ignore[arg-type]
    except ValueError:
        raise ValueError(
            f"{name} is uneven. Give the examples' lengths, not the examples."
        ) from None
    if not values.size:
        raise ValueError(f"{name} is empty: there are no examples to batch.")
    if values.dtype.kind not in "iuf" or (values.dtype.kind == "f" and (values % 1 != 0).any()):
        raise TypeError(f"{name} must hold whole numbers, not {values.dtype.name} values.")
    for wrong, what in ((values < 0, "negative"), (values > LONGEST, f"over {LONGEST:,}")):
        if wrong.any():
            index = int(np.argwhere(np.atleast_1d(wrong))[0][0])
            raise ValueError(f"{name}[{index}] is {what}: {np.atleast_1d(values)[index]}.")
    return values.astype(np.int32)


def find_too_long(
    lengths: Lengths, budget: Budget, too_long: TooLong, first_index: int = 0
) -> NDArray[np.intp]:
    if too_long not in ("error", "alone", "skip"):
        raise ValueError(f"too_long must be 'error', 'alone' or 'skip', not {too_long!r}.")
    widths = budget.widths(lengths.max(1))
    found = np.flatnonzero(widths > budget.max_tokens)
    if not len(found):
        return found
    longest = int(widths.argmax())
    problem = (
        f"max_tokens={budget.max_tokens} is below the padded length of {len(found):,} of the "
        f"examples; the longest is example {first_index + longest}, with {widths[longest]:,}."
    )
    if too_long == "error":
        raise ValueError(
            f"{problem} Raise max_tokens, cut them, or pass too_long='alone' or 'skip'."
        )
    fate = "Each gets a batch of its own." if too_long == "alone" else "They are left out."
    warnings.warn(f"{problem} {fate}", stacklevel=3)
    return found
