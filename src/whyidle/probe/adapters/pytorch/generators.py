"""The global random generators that a dataset may draw from: Python's, torch's and NumPy's."""

import contextlib
import random
import sys
from typing import Any, Iterator, Tuple

import torch

States = Tuple[Any, Any, Any]


def states() -> States:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()


def restore(earlier: States) -> None:
    random.setstate(earlier[0])
    torch.set_rng_state(earlier[1])
    if earlier[2] is not None:
        sys.modules["numpy.random"].set_state(earlier[2])


def seed(number: int) -> None:
    random.seed(number)
    torch.default_generator.manual_seed(number)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(number % 2**32)


def have_drawn_since(earlier: States) -> bool:
    now = states()
    numpy = [each and (each[1].tobytes(), each[2:]) for each in (earlier[2], now[2])]
    return bool(earlier[0] != now[0] or not earlier[1].equal(now[1]) or numpy[0] != numpy[1])


@contextlib.contextmanager
def seeded(number: int) -> Iterator[States]:
    """Seed the generators and yield their states. Put the earlier states back afterwards."""
    outer = states()
    try:
        seed(number)
        yield states()
    finally:
        restore(outer)
