"""Which rank of which job this process is."""

import os
import sys
import zlib
from typing import Any, Dict

# The same on every machine of one job. Only their checksum is kept.
SHARED_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


def starter_pid() -> int:
    """A worker's parent may be a fork server, as it is by default from Python 3.14."""
    starter: Any = getattr(sys.modules.get("multiprocessing"), "parent_process", bool)()
    return int(starter.pid) if starter else os.getppid()


def is_one_of_several() -> bool:
    return (place_in_job()["world_size"] or 0) > 1


def place_in_job() -> Dict[str, Any]:
    """A process that multiprocessing.spawn started has no variable that tells."""
    rank = world_size = None
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    else:
        for own, all_ in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
            if rank is None and os.environ.get(own, "").isdigit():
                count = os.environ.get(all_, "")
                rank, world_size = int(os.environ[own]), int(count) if count.isdigit() else None
    shared = repr([os.environ.get(name) for name in SHARED_VARIABLES])
    return {"rank": rank, "world_size": world_size, "job_key": "%08x" % zlib.crc32(shared.encode())}
