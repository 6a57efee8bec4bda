"""Works out how a batch marks its padding: by a mask, by lengths or by a pad id."""

from typing import Any, Callable, List, Optional, Tuple

import torch

Leaf = Tuple[str, Any]
RealTokens = Callable[[List[Leaf]], Tuple[int, int]]  # Real tokens, and all positions.

ROWS_EXAMINED = 32
INTEGERS = (torch.int64, torch.int32)


def is_token_ids(tensor: Any) -> bool:
    dims = tensor.dim()
    return tensor.dtype in INTEGERS and (dims == 2 or (dims == 3 and tensor.shape[2] == 1))


def find_real_tokens(leaves: List[Leaf]) -> Optional[RealTokens]:
    """A way to count the model's input tokens in batches like this one."""
    if not all(_is_readable(tensor) for _, tensor in leaves):
        return None
    sequences = [
        index
        for index, (name, tensor) in enumerate(leaves)
        if tensor.dim() in (2, 3) and not any(word in name for word in ("label", "mask", "type"))
    ]
    if not sequences:
        return None
    for find in (_from_mask, _from_lengths, _from_pad_id):
        found = find(leaves, sequences[0])
        if found is not None:
            return found
    return None


def _is_readable(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.device.type != "cpu":
        return False
    try:
        return bool(tensor.data_ptr())  # Sparse tensors and those under vmap have no memory.
    except RuntimeError:
        return False


def _from_mask(leaves: List[Leaf], sequence: int) -> Optional[RealTokens]:
    tokens = leaves[sequence][1]
    for index, (name, mask) in enumerate(leaves):
        if index == sequence or mask.shape != tokens.shape[:2]:
            continue
        if name == "attention_mask":
            return _mask_counter(index, marks_padding=False)
        # Any other mask may select targets, so it must be seen to cover constant filler.
        if "mask" in name or mask.dtype == torch.bool:
            marked = mask[:ROWS_EXAMINED] != 0
            for marks_padding, padded in ((False, ~marked), (True, marked)):
                at_an_end = bool(padded[:, -1].any() or padded[:, 0].any())
                if at_an_end and _is_filler(tokens[:ROWS_EXAMINED][padded]):
                    return _mask_counter(index, marks_padding)
    return None


def _mask_counter(index: int, marks_padding: bool) -> RealTokens:
    def count(leaves: List[Leaf]) -> Tuple[int, int]:
        mask = leaves[index][1]
        marked, positions = int(torch.count_nonzero(mask)), mask.numel()
        return positions - marked if marks_padding else marked, positions

    return count


def _is_filler(values: Any) -> bool:
    return values.numel() > 1 and bool((values == values.reshape(-1)[0]).all())


def _from_lengths(leaves: List[Leaf], sequence: int) -> Optional[RealTokens]:
    tokens = leaves[sequence][1]
    for index, (name, lengths) in enumerate(leaves):
        if lengths.dim() != 1 or lengths.dtype not in INTEGERS or len(lengths) not in tokens.shape:
            continue
        rows = tokens if len(lengths) == len(tokens) else tokens.transpose(0, 1)
        width = rows.shape[1]
        if len(rows) != len(lengths) or int(lengths.min()) < 1 or int(lengths.max()) > width:
            continue
        # Class labels look like lengths too, so without a name the filler must be where they say.
        beyond = torch.arange(width, device="cpu") >= lengths[:ROWS_EXAMINED, None]
        if "len" in name.lower() or _is_filler(rows[:ROWS_EXAMINED][beyond]):
            return _length_counter(index, sequence)
    return None


def _length_counter(index: int, sequence: int) -> RealTokens:
    def count(leaves: List[Leaf]) -> Tuple[int, int]:
        shape = leaves[sequence][1].shape
        return sum(leaves[index][1].tolist()), shape[0] * shape[1]

    return count


def _from_pad_id(leaves: List[Leaf], sequence: int) -> Optional[RealTokens]:
    tokens = leaves[sequence][1]
    if not is_token_ids(tokens):
        return None
    grid = tokens.reshape(tokens.shape[:2])
    for rows in (grid[:ROWS_EXAMINED], grid.t()[:ROWS_EXAMINED]):
        for ordered in (rows, rows.flip(1)):
            pad_id = _trailing_filler(ordered)
            if pad_id is not None:
                return _pad_id_counter(sequence, pad_id)
    return None


def _trailing_filler(rows: Any) -> Optional[int]:
    """The value that rows end in, if it comes in runs and stands almost nowhere else."""
    last = rows[:, -1].tolist()
    value = max(set(last), key=last.count)
    matches = rows == value
    runs = matches.flip(1).long().cumprod(1).sum(1)
    in_runs = int(runs.sum())
    # A start or end marker fills whole rows or one column; padding leaves every row some text.
    ragged = in_runs >= 4 and 2 <= int(runs.max()) < rows.shape[1]
    return int(value) if ragged and in_runs >= 0.9 * int(matches.sum()) else None


def _pad_id_counter(sequence: int, pad_id: int) -> RealTokens:
    def count(leaves: List[Leaf]) -> Tuple[int, int]:
        tokens = leaves[sequence][1]
        return int(torch.count_nonzero(tokens != pad_id if pad_id else tokens)), tokens.numel()

    return count
