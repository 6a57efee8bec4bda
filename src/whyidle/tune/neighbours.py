"""What a job must allow for, if it is to start beside others that are waiting for their turn."""

import contextlib
import socket
from collections.abc import Iterable

import psutil

from whyidle.collect.host import process_tree
from whyidle.model.sensors import Machine
from whyidle.probe.core.heap import available_bytes

# A job goes on growing, as when it first evaluates.
MEMORY_MARGIN = 1.25
# Otherwise the first job takes most of a GPU's memory, whatever it needs.
SHARING_VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def has_room_for_another(pid: int, machine: Machine) -> bool:
    """Whether the host and the GPUs could hold a second job like this one."""
    used_bytes = 0
    for process in process_tree(pid)[1:]:
        with contextlib.suppress(psutil.Error):
            used_bytes += process.memory_full_info().uss
    for gpu in machine.gpus:
        used_mib = gpu.samples.memory_mib[gpu.samples.memory_mib >= 0]
        if len(used_mib) and gpu.memory_total_mib:
            needed_mib = MEMORY_MARGIN * (used_mib.max() - used_mib[0])
            if needed_mib > gpu.memory_total_mib - used_mib.max():
                return False
    return MEMORY_MARGIN * used_bytes < available_bytes()


def other_ports(pids: Iterable[int]) -> dict[int, int]:
    """Return a free port for each one that these jobs listen on."""
    theirs = {each.pid for pid in pids for each in process_tree(pid)}
    sockets = psutil.net_connections("tcp") if theirs else []
    taken = {n.laddr[1] for n in sockets if n.laddr and n.status == "LISTEN" and n.pid in theirs}
    with contextlib.ExitStack() as cleanup:
        spare = (cleanup.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in taken)
        return {port: each.getsockname()[1] for port, each in zip(taken, spare, strict=True)}
