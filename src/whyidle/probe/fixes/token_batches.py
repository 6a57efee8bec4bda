"""Cuts examples into batches that each fill a budget of padded tokens.

Saved sampler states name a position in this plan, so the same input must always give the same one.
"""

import heapq
from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

MOST_EVENED_STEPS = 4


class Budget(NamedTuple):
    max_tokens: int
    max_examples: Optional[int] = None
    multiple: int = 1
    boundaries: Sequence[int] = ()

    def widths(self, lengths: Any) -> Any:
        """Return what each length is padded to. An empty example still takes a position."""
        widths = np.maximum(lengths, 1)
        if self.boundaries:
            edges = np.array([*self.boundaries, 0], dtype=widths.dtype)
            widths = np.maximum(widths, edges[np.searchsorted(edges[:-1], widths)])
        return -(-widths // self.multiple) * self.multiple if self.multiple > 1 else widths

    def size_at(self, width: int) -> int:
        return min(max(self.max_tokens // width, 1), self.max_examples or self.max_tokens)


class Batches(NamedTuple):
    """Batch `[step, rank]` is `order[starts[step, rank] : ends[step, rank]]`."""

    order: Any
    starts: Any
    ends: Any

    def batch(self, step: int, rank: int) -> List[int]:
        return self.order[self.starts[step, rank] : self.ends[step, rank]].tolist()  # type: ignore[no-any-return]


def plan(lengths: Any, order: Any, budget: Budget, ranks: int, rng: Any) -> Batches:
    """`lengths` has a row for each example and a column for each side. Ties keep `order`."""
    order, starts, ends = cut(lengths, order, budget)
    tokens = np.append(0, np.cumsum(lengths.sum(1)[order]))
    if ranks > 1 and not budget.boundaries:
        starts = _with_even_tail(
            starts, tokens, budget.widths(lengths.max(1)[order]), budget, ranks
        )
        ends = np.append(starts[1:], len(order))
    starts, ends = _as_many_for_each_rank(starts, ends, tokens, ranks)
    # The batches of one step are neighbours in the work that they hold.
    by_work = np.argsort(tokens[starts] - tokens[ends], kind="mergesort").reshape(-1, ranks)
    if rng is not None:
        by_work = by_work[rng.permutation(len(by_work))]
    # No rank always gets the heaviest.
    turns = (np.arange(ranks) + np.arange(len(by_work))[:, None]) % ranks
    chosen = by_work[np.arange(len(by_work))[:, None], turns]
    return Batches(order, starts[chosen], ends[chosen])


def cut(lengths: Any, order: Any, budget: Budget) -> Tuple[Any, Any, Any]:
    """Return the order from longest to shortest, and where in it each batch starts and ends."""
    longest = lengths.max(1)
    for key in _sort_keys(lengths, longest, budget):
        # NumPy sorts 16-bit numbers in linear time.
        falling = (key.max() - key).astype(np.uint16 if key.max() - key.min() < 2**16 else np.int64)
        order = order[np.argsort(falling[order], kind="mergesort")]
    widths = budget.widths(longest[order])
    run_ends = np.append(np.flatnonzero(widths[1:] != widths[:-1]) + 1, len(order))
    pieces, position = [], 0
    for run_end in run_ends.tolist():
        if position < run_end:
            size = budget.size_at(int(widths[position]))
            pieces.append(np.arange(position, run_end, size))
            # Shorter examples fill up a run's last batch, unless the buckets were given.
            position = run_end if budget.boundaries else int(pieces[-1][-1]) + size
    starts = np.concatenate(pieces)
    return order, starts, np.append(starts[1:], len(order))


def _sort_keys(lengths: Any, longest: Any, budget: Budget) -> List[Any]:
    """Return the keys to sort by, the main one last. Within a width the order stays random."""
    if lengths.shape[1] == 1:
        return [budget.widths(longest)]
    source, target = budget.widths(lengths[:, 0]), budget.widths(lengths[:, 1])
    widths = np.maximum(source, target)
    # Up one width and down the next, so that a batch across the two is alike on both sides.
    runs = np.searchsorted(np.unique(widths), widths)
    return [np.where(runs % 2, source - target, target - source), widths]


def _with_even_tail(starts: Any, tokens: Any, widths: Any, budget: Budget, ranks: int) -> Any:
    """Cuts the shortest examples afresh, into whole steps of equal work, if that fits."""
    over = len(starts) % ranks or ranks
    for steps in range(1, MOST_EVENED_STEPS + 1):
        kept = len(starts) - over - (steps - 1) * ranks
        if kept < 0:
            break
        shares = np.linspace(tokens[starts[kept]], tokens[-1], steps * ranks, endpoint=False)
        cuts = np.append(starts[kept], np.searchsorted(tokens, shares[1:]))
        sizes = np.diff(np.append(cuts, len(widths)))
        if sizes.min() > 0 and all(
            n <= budget.size_at(int(widths[at])) for at, n in zip(cuts, sizes)
        ):
            return np.append(starts[:kept], cuts)
    return starts


def _as_many_for_each_rank(starts: Any, ends: Any, tokens: Any, ranks: int) -> Tuple[Any, Any]:
    """Splits the lightest batches, so that they make up one light step together."""
    missing = -len(starts) % ranks
    if not missing:
        return starts, ends
    work, sizes = tokens[ends] - tokens[starts], ends - starts
    lightest = np.argsort(work, kind="mergesort")[: ranks - missing]
    if (sizes[lightest] - 1).sum() < missing:
        lightest = np.argsort(-sizes, kind="mergesort")[:ranks]
    parts = dict.fromkeys(lightest.tolist(), 1)
    heaviest = [(-float(work[each]), each) for each in parts if sizes[each] > 1]
    heapq.heapify(heaviest)
    while missing and heaviest:
        each = heapq.heappop(heaviest)[1]
        parts[each], missing = parts[each] + 1, missing - 1
        if parts[each] < sizes[each]:
            heapq.heappush(heaviest, (-work[each] / parts[each], each))
    cuts = [starts[each] + sizes[each] * k // n for each, n in parts.items() for k in range(1, n)]
    starts = np.sort(np.append(starts, np.array(cuts, dtype=starts.dtype)))
    ends = np.append(starts[1:], ends[-1])
    # If every batch is down to one example, the last few can only be repeated.
    again = np.arange(-missing, 0) % len(starts)
    return np.append(starts, starts[again]), np.append(ends, ends[again])
