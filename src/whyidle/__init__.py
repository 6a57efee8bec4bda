"""whyidle tells you why your GPU is idle while you train.

This module and `whyidle.feed` are the public API. Both import what they need when it is asked for.
"""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whyidle.model import VERSION

if TYPE_CHECKING:
    from whyidle.model.errors import InputError
    from whyidle.model.report import Report
    from whyidle.notebook import Run, load_ipython_extension, watch

__version__ = VERSION
__all__ = ["InputError", "Report", "Run", "explain", "load_ipython_extension", "watch"]

_HOMES = {
    "InputError": "model.errors",
    "Report": "model.report",
    "Run": "notebook",
    "load_ipython_extension": "notebook",
    "watch": "notebook",
}


def explain(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> "Report":
    """The report on a saved run, a trace, a folder of ranks or nvidia-smi's text.

    Its fields are the keys of the JSON report. Bad input raises `InputError`.
    """
    from whyidle import jobs

    return jobs.explain([Path(each) for each in (path, *more)])


def __getattr__(name: str) -> Any:
    if name == "feed":
        return importlib.import_module(f"{__name__}.feed")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
