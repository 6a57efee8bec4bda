"""Works out how a batch marks its padding: by a mask, by lengths or by a pad id.

It keeps to the methods that all libraries' arrays have in common.
"""

import itertools
import re
from typing import Any, Callable, List, Optional, Tuple

Leaf = Tuple[str, Any]
RealTokens = Callable[[List[Leaf]], Tuple[int, int]]  # Real tokens, and all positions.

ROWS_EXAMINED = 32
_INTEGERS = re.compile(r"\bint(16|32|64)\b")
_TEXT = re.compile(r"object|string|^[<|][SU]")
# A mask may mark the real tokens, or the padding.
_MASK_READINGS: List[Callable[[Any], Any]] = [lambda mask: mask != 0, lambda mask: mask == 0]


def is_token_ids(shape: Any, dtype: Any) -> bool:
    """Axes of one may follow the positions. None is an unknown size."""
    is_discrete = _INTEGERS.search(str(dtype)) or _TEXT.search(str(dtype))
    return bool(is_discrete) and len(shape) >= 2 and shape[1] != 1 and set(shape[2:]) <= {1}


def find_real_tokens(leaves: List[Leaf]) -> Optional[RealTokens]:
    """Return a function that counts the model's input tokens in batches like this one."""
    for sequence, (name, array) in enumerate(leaves):
        if array.ndim in (2, 3) and not re.search("label|mask|type", name) and all(array.shape):
            finders = (_from_mask, _from_lengths, _from_pad_id)
            return next(filter(None, (find(leaves, sequence) for find in finders)), None)
    return None


def _counter(index: int, count: Callable[[Any], Any], sequence: int) -> RealTokens:
    def real_tokens(leaves: List[Leaf]) -> Tuple[int, int]:
        shape = leaves[sequence][1].shape
        return int(count(leaves[index][1]).sum()), int(shape[0] * shape[1])

    return real_tokens


def _is_filler(values: Any) -> bool:
    flat = values.reshape(-1)
    return len(flat) > 1 and bool((flat == flat[0]).all())


def _from_mask(leaves: List[Leaf], sequence: int) -> Optional[RealTokens]:
    tokens = leaves[sequence][1]
    for index, (name, mask) in enumerate(leaves):
        if index == sequence or mask.shape != tokens.shape[:2]:
            continue
        if name == "attention_mask":
            return _counter(index, _MASK_READINGS[0], sequence)
        # Any other mask may select targets, so it must be seen to cover constant filler.
        if "mask" in name or "bool" in str(mask.dtype):
            for real in _MASK_READINGS:
                padded = ~real(mask[:ROWS_EXAMINED])
                at_an_end = bool(padded[:, -1].any() or padded[:, 0].any())
                if at_an_end and _is_filler(tokens[:ROWS_EXAMINED][padded]):
                    return _counter(index, real, sequence)
    return None


def _from_lengths(leaves: List[Leaf], sequence: int) -> Optional[RealTokens]:
    tokens = leaves[sequence][1]
    for index, (name, lengths) in enumerate(leaves):
        is_column = lengths.ndim == 1 and len(lengths) in tokens.shape[:2]
        if not (is_column and _INTEGERS.search(str(lengths.dtype))):
            continue
        by_rows = len(lengths) == len(tokens)
        if int(lengths.min()) < 1 or int(lengths.max()) > tokens.shape[by_rows]:
            continue
        # Class labels look like lengths too, so without a name the filler must be where they say.
        beyond = [
            tokens[row, length:] if by_rows else tokens[length:, row]
            for row, length in enumerate(lengths[:ROWS_EXAMINED].tolist())
        ]
        values = [value for each in beyond for value in each.reshape(-1)[:1024].tolist()]
        if "len" in name.lower() or (len(values) > 1 and len(set(values)) == 1):
            return _counter(index, lambda each: each, sequence)
    return None


def _from_pad_id(leaves: List[Leaf], sequence: int) -> Optional[RealTokens]:
    tokens = leaves[sequence][1]
    if not is_token_ids(tokens.shape, tokens.dtype):
        return None
    grid = tokens.reshape(tokens.shape[:2])
    for rows in (grid[:ROWS_EXAMINED].tolist(), grid.T[:ROWS_EXAMINED].tolist()):
        for ordered in ([row[::-1] for row in rows], rows):
            pad_id = _leading_filler(ordered)
            if pad_id is not None:
                return _counter(sequence, lambda each: each != pad_id, sequence)  # noqa: B023
    return None


def _leading_filler(rows: List[List[Any]]) -> Any:
    """Return the value that rows begin with, if it comes in runs and stands almost nowhere else."""
    first = [row[0] for row in rows]
    value = max(set(first), key=first.count)
    runs = [len(list(next(itertools.groupby(row))[1])) if row[0] == value else 0 for row in rows]
    # A start or end marker fills whole rows or one column; padding leaves every row some text.
    ragged = sum(runs) >= 4 and 2 <= max(runs) < len(rows[0])
    return value if ragged and sum(runs) >= 0.9 * sum(row.count(value) for row in rows) else None
