"""Which rank of which job this process is."""

import contextlib
import os
import sys
import zlib
from collections import deque
from typing import Any, Callable, Deque, List, Optional, Tuple

from ..adapters import JOB_ID_VARIABLES

ANSWERS_KEPT = 256
# The same on every machine of one job. Only their checksum is kept.
SHARED_VARIABLES = ("MASTER_PORT", *JOB_ID_VARIABLES, "SLURM_JOB_ID")

# A spawned process has no variable that tells, so adapters add a way to ask their framework.
process_groups: List[Callable[[], Optional[Tuple[int, int]]]] = []


def starter_pid() -> int:
    """Return the process that started this one. Its parent may be a fork server instead."""
    starter: Any = getattr(sys.modules.get("multiprocessing"), "parent_process", bool)()
    return int(starter.pid) if starter else os.getppid()


def is_one_of_several() -> bool:
    return (place_in_job()[1] or 0) > 1


class Agreement:
    """Lets the ranks on one machine decide alike, although their clocks differ."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._links: Deque[str] = deque()

    def on(self, question: str, own_answer: int) -> int:
        """Return the answer of the first rank that asked this question."""
        if not is_one_of_several():
            return own_answer
        link = os.path.join(self._folder, question)
        self._links.append(link)
        if len(self._links) > ANSWERS_KEPT:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._links.popleft())
        with contextlib.suppress(FileExistsError):
            os.symlink("%d" % own_answer, link)
        return int(os.readlink(link))


def place_in_job() -> Tuple[Optional[int], Optional[int], str]:
    """Return the rank, the number of ranks, and a key that the job's machines share."""
    rank, world_size = next(filter(None, (ask() for ask in process_groups)), (None, None))
    for own, all_ in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank is None and os.environ.get(own, "").isdigit():
            count = os.environ.get(all_, "")
            rank, world_size = int(os.environ[own]), int(count) if count.isdigit() else None
    shared = repr([os.environ.get(name) for name in SHARED_VARIABLES])
    return rank, world_size, "%08x" % zlib.crc32(shared.encode())
