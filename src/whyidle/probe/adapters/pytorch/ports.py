"""Moves a job's rendezvous off the ports that another job beside it listens on."""

from typing import Any, Dict

import torch

from ...core.patches import lasting


def move(ports: Dict[str, int]) -> None:
    store = torch.distributed.TCPStore  # type: ignore[attr-defined]
    original = store.__init__

    def moved(port: int) -> int:
        return ports.get(str(port), port)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if "port" in kwargs:
            kwargs["port"] = moved(kwargs["port"])
        original(self, *args[:1], *map(moved, args[1:2]), *args[2:], **kwargs)

    lasting.replace(store, "__init__", __init__)
