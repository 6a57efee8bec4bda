"""Reads numbers out of the running job, such as its epochs, by the names that its source uses."""

import contextlib
import math
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, Dict, List, Optional

from .transparent import PROBE_FOLDER


def read(wanted: Dict[str, List[str]]) -> List[Dict[str, Any]]:
    """Describe each frame of the caller's stack whose file has `wanted` names, innermost first."""
    frames: List[Dict[str, Any]] = []
    frame: Optional[FrameType] = sys._getframe(1)
    while frame is not None:
        as_run = frame.f_code.co_filename
        file = next((each for each in wanted if _is_same(each, as_run)), None)
        if file is not None and not as_run.startswith(PROBE_FOLDER):
            visible, numbers, lengths = {**frame.f_globals, **frame.f_locals}, {}, {}
            for name in wanted[file]:
                with contextlib.suppress(Exception):
                    value = _look_up(visible, name)
                    if type(value) in (int, float) and math.isfinite(value):
                        numbers[name] = value
                    elif hasattr(value, "batch_sampler"):
                        lengths[name] = len(value)
            place = {"file": file, "line": frame.f_lineno or 0}
            frames.append({**place, "numbers": numbers, "loader_lengths": lengths})
        frame = frame.f_back
    return frames


def given_flags() -> List[str]:
    """Return the names of the flags on the job's command line, without their values."""
    return [each.partition("=")[0] for each in sys.argv[1:] if each.startswith("-")]


def _is_same(absolute: str, file: str) -> bool:
    # Before Python 3.9, a script's name is as relative as it was typed.
    return absolute == file or absolute.endswith("/" + file.lstrip("./"))


def _look_up(value: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        if isinstance(value, Mapping):
            value = value[part] if part in value else None  # noqa: SIM401
        else:
            value = getattr(value, part)
    return value
