"""Counts the samples and real tokens in a batch of NumPy arrays."""

from collections.abc import Mapping
from typing import Any, List, Optional, Tuple

from ..watch import Counts

Leaf = Tuple[str, Any]

MOST_DEPTH = 4
ROWS_EXAMINED = 64


def named_leaves(value: Any, name: str = "", depth: int = 0) -> List[Leaf]:
    if hasattr(value, "shape"):
        return [(name, value)]
    if depth >= MOST_DEPTH:
        return []
    if isinstance(value, Mapping):
        items = [(str(key), item) for key, item in value.items()]
    elif isinstance(value, (tuple, list)):
        items = list(zip(getattr(value, "_fields", None) or [name] * len(value), value))
    else:
        return []
    return [leaf for key, item in items for leaf in named_leaves(item, key, depth + 1)]


def may_be_tokens(shape: Any, kind: str) -> bool:
    """`kind` is NumPy's letter. Axes of one may follow the positions; None is an unknown size."""
    return kind in "iOSU" and len(shape) >= 2 and shape[1] != 1 and set(shape[2:]) <= {1}


class TokenCounter:
    def __init__(self) -> None:
        self._pad: Any = None

    def count(self, samples: int, readable: List[Leaf]) -> Counts:
        """`readable` holds those of the batch's arrays that are in the host's memory."""
        rows = [
            (name, each) for name, each in readable if may_be_tokens(each.shape, each.dtype.kind)
        ]
        for name, mask in rows:
            if name in ("attention_mask", "padding_mask"):
                return Counts(samples, int((mask != 0).sum()), mask.size)
        rows = [
            row for row in rows if not any(word in row[0] for word in ("label", "mask", "type"))
        ]
        if not rows or not rows[0][1].size:
            return Counts(samples)
        ids = rows[0][1].reshape(rows[0][1].shape[:2])
        if self._pad is None:
            some = ids[:ROWS_EXAMINED]
            self._pad = _trailing_filler(some)
            if self._pad is None:
                self._pad = _trailing_filler(some[:, ::-1])
        real = ids.size if self._pad is None else int((ids != self._pad).sum())
        return Counts(samples, real, ids.size)

    def count_batch(self, batch: Any) -> Counts:
        leaves = [(name, each) for name, each in named_leaves(batch) if len(each.shape)]
        readable = [leaf for leaf in leaves if type(leaf[1]).__name__ == "ndarray"]
        return self.count(int(leaves[0][1].shape[0] or 0), readable) if leaves else Counts()


def _trailing_filler(rows: Any) -> Optional[Any]:
    """The value that rows end in, if it comes in runs and stands almost nowhere else."""
    last = rows[:, -1].tolist()
    value = max(set(last), key=last.count)
    matches = rows == value
    runs = matches[:, ::-1].cumprod(1).sum(1)
    # A start or end marker fills one column; padding leaves some row some text.
    ragged = runs.sum() >= 4 and runs.max() >= 2 and runs.min() < rows.shape[1]
    return value if ragged and runs.sum() >= 0.9 * matches.sum() else None
