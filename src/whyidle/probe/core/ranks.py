"""Which rank of which job this process is."""

import contextlib
import os
import sys
import zlib
from typing import Any, Callable, List, Optional, Tuple

from ..adapters import JOB_ID_VARIABLES

# The same on every machine of one job. Only their checksum is kept.
SHARED_VARIABLES = ("MASTER_PORT", *JOB_ID_VARIABLES, "SLURM_JOB_ID")

# A spawned process has no variable that tells, so adapters add a way to ask their framework.
process_groups: List[Callable[[], Optional[Tuple[int, int]]]] = []


def starter_pid() -> int:
    """A worker's parent may be a fork server, as it is by default from Python 3.14."""
    starter: Any = getattr(sys.modules.get("multiprocessing"), "parent_process", bool)()
    return int(starter.pid) if starter else os.getppid()


def is_one_of_several() -> bool:
    return (place_in_job()[1] or 0) > 1


def first_answer(link: str, answer: str) -> str:
    """The ranks' clocks differ, so the first to ask under a name decides for all."""
    if not is_one_of_several():
        return answer
    with contextlib.suppress(FileExistsError):
        os.symlink(answer, link)
    return os.readlink(link)


def place_in_job() -> Tuple[Optional[int], Optional[int], str]:
    """The rank, the number of ranks, and a key that the job's machines share."""
    rank, world_size = next(filter(None, (ask() for ask in process_groups)), (None, None))
    for own, all_ in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank is None and os.environ.get(own, "").isdigit():
            count = os.environ.get(all_, "")
            rank, world_size = int(os.environ[own]), int(count) if count.isdigit() else None
    shared = repr([os.environ.get(name) for name in SHARED_VARIABLES])
    return rank, world_size, "%08x" % zlib.crc32(shared.encode())
