import re

import numpy as np

from whyidle.account.host_load import HostLoad
from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.model.report import Evidence
from whyidle.model.sensors import CpuSplit
from whyidle.model.stacks import Stacks
from whyidle.rules.common.input_work import building_samples, waiting_share
from whyidle.rules.common.rule import Claim, DeviceContext, MachineContext, Rule

_READS = re.compile(
    r"\b(open|p?read\w*|imread|fromfile|load|loadtxt|recv\w*|urlopen|get_object|download\w*)\("
)
_READING_FILES = re.compile(r"/(socket|ssl|http/client|tarfile|zipfile)\.py$")
FEWEST_HOST_SAMPLES = 5
LEAST_MACHINE_IO_WAIT_PERCENT = 20
ADVICE = "Copy the data to a local disk, or pack it into fewer, larger files."


def _is_reading(stacks: Stacks, stack: int) -> bool:
    if stack < 0 or (site := stacks.site(stack)) < 0:
        return False
    # Waiting for a worker's answer also ends in a socket or a pipe.
    if any("multiprocessing" in frame.file for frame in stacks.walk(stack)[:4]):
        return False
    code = stacks.leaf(site).code or ""
    return bool(_READS.search(code) or _READING_FILES.search(stacks.leaf(stack).file))


def check(context: DeviceContext) -> Claim | None:
    if context.account.process.attached:
        return _from_stacks(context)
    samples, load = building_samples(context), context.load
    if samples is None or not samples.weight_ns.sum() or (load and load.cores_are_used_up):
        return None
    on_disk = _is_blocked(load)
    stacks = context.recording.stacks
    reading = [stack for stack in np.unique(samples.stack).tolist() if _is_reading(stacks, stack)]
    reads = samples if on_disk else samples.take(np.isin(samples.stack, reading))
    waiting = waiting_share(reads) or 0
    if waiting * int(reads.weight_ns.sum()) < 0.5 * int(samples.weight_ns.sum()):
        return None
    share = context.share(Cause.INPUT)
    if not context.loses_real_time(share):
        return None
    return Claim(
        f"Building a batch waits for reads: the CPU is idle for {waiting:.0%} of that time.",
        [ADVICE],
        context.where(dict(sum_by(reads.stack, reads.weight_ns))),
        {
            "off_cpu_share": round(waiting, 2),
            **_disk_evidence(load),
        },
        {Cause.INPUT: share},
    )


def _disk_evidence(load: HostLoad | None) -> Evidence:
    names = ("disk_wait_share", "io_wait_share", "read_bytes_per_s")
    return {name: getattr(load, name, None) for name in names}


def _is_blocked(load: HostLoad | None) -> bool:
    return load is not None and load.samples >= FEWEST_HOST_SAMPLES and load.disk_wait_share > 0.5


def _from_stacks(context: DeviceContext) -> Claim | None:
    share, load = context.share(Cause.INPUT), context.load
    if not (_is_blocked(load) and context.loses_real_time(share)):
        return None
    where = context.where(context.lines(Cause.INPUT))
    message = "The job waits for its batches while its processes are blocked on a disk."
    return Claim(message, [ADVICE], where, _disk_evidence(load), {Cause.INPUT: share})


def check_machine(context: MachineContext) -> Claim | None:
    """Where there are no stacks to show what the job waits for."""
    machine, devices = context.recording.sensors, [view.id for view in context.job_views]
    busy = [view.utilization for view in context.job_views if view.utilization is not None]
    if machine is None or min(busy, default=0) > 0.7:
        return None
    if _is_blocked(context.load) and not any(each.lines for each in context.accounts):
        message = "The job's processes are blocked on a disk most of the time."
        return Claim(message, [ADVICE], [], _disk_evidence(context.load), devices=devices)
    splits = [CpuSplit.mean(each) for each in (machine.top, machine.iostat[1:]) if each]
    percent = max((each.io_wait_percent for each in splits), default=0)
    if busy and percent >= LEAST_MACHINE_IO_WAIT_PERCENT:
        message = f"I/O wait is {percent:.0f}% on this machine, from this job or another."
        return Claim(message, [ADVICE], [], {"io_wait_share": percent / 100}, devices=devices)
    return None


RULE = Rule(
    "slow-storage",
    "waiting for storage",
    problem="Batches are late because reads from a disk or a network are slow.",
    evidence="An input wait with cores to spare, most of it spent off the CPU on lines that read, "
    "or with the job's processes blocked on a disk. In text: 20% I/O wait beside an idle GPU.",
    remedy="A local copy of the data, or fewer and larger files.",
    check=check,
    check_machine=check_machine,
)
