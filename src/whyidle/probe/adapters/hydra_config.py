"""Reads the whole numbers in the configuration of a job that Hydra runs."""

import sys
from typing import Any, Dict

MOST_KEYS = 2000


def configured_numbers() -> Dict[str, int]:
    """Text is left out, since it may hold secrets."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "hydra.core.utils":
        frame = frame.f_back
    config = None if frame is None else frame.f_locals.get("task_cfg")
    if config is None:
        return {}
    found: Dict[str, int] = {}
    waiting = [("", sys.modules["omegaconf"].OmegaConf.to_container(config))]
    while waiting and len(found) < MOST_KEYS:
        prefix, table = waiting.pop()
        for key, value in table.items():
            if isinstance(value, dict):
                waiting.append(("%s%s." % (prefix, key), value))
            elif isinstance(value, int):
                found["%s%s" % (prefix, key)] = value
    return found
