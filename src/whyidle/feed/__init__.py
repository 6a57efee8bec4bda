"""The fixes as a library, for people who write their own loop. Each piece works alone.

`TokenBatchSampler` and `cache_decoding` need only NumPy. The others import PyTorch at first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from whyidle.feed.cache import cache_decoding
from whyidle.feed.sampler import TokenBatchSampler

if TYPE_CHECKING:
    from whyidle.feed.graphed import GraphedStep
    from whyidle.feed.metrics import RunningMeans
    from whyidle.feed.prefetch import Prefetch

__all__ = ["GraphedStep", "Prefetch", "RunningMeans", "TokenBatchSampler", "cache_decoding"]

_NEED_TORCH = {"GraphedStep": "graphed", "Prefetch": "prefetch", "RunningMeans": "metrics"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
