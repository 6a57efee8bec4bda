"""Takes off each batch the padding that all of its rows share."""

import functools
from collections.abc import MutableMapping
from typing import Any, Optional

import torch

from ...adapters.pytorch.identity import Options
from .loading import LoaderFix

# With any other field, such as an answer's position, the loss may run over the padding too.
FIELDS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}
IGNORED_LABEL = -100


def trimmed(collate: Any, samples: Any) -> Any:
    batch = collate(samples)
    mask = batch.get("attention_mask") if isinstance(batch, MutableMapping) else None
    if not (torch.is_tensor(mask) and mask.dim() == 2 and set(batch) <= FIELDS):
        return batch
    by_token = [name for name, each in batch.items() if getattr(each, "shape", None) == mask.shape]
    is_needed = mask != 0
    if "labels" in by_token:
        is_needed = is_needed | (batch["labels"] != IGNORED_LABEL)
    # Only on the right, since the tokens would otherwise get other positions.
    for last in is_needed.any(0).nonzero()[-1:].flatten().tolist():
        for name in by_token:
            batch[name] = batch[name][:, : last + 1].contiguous()
    return batch


class TrimPadding(LoaderFix):
    def change(self, loader: Any) -> bool:
        loader.collate_fn = functools.partial(trimmed, loader.collate_fn)
        return True

    def holds_for(self, loader: Options) -> Optional[str]:
        if self.job.settings.model_facts.get("heeds_masks"):
            return None
        return "only the models of transformers are known to ignore what their mask hides"
