import re

import numpy as np

from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.model.stacks import Stacks
from whyidle.rules.host_load import host_load
from whyidle.rules.input_work import building_samples, waiting_share
from whyidle.rules.rule import Case, Claim, Rule

_READS = re.compile(
    r"\b(open|p?read\w*|imread|fromfile|load|loadtxt|recv\w*|urlopen|get_object|download\w*)\("
)
_READING_FILES = re.compile(r"/(socket|ssl|http/client|tarfile|zipfile)\.py$")
FEWEST_HOST_SAMPLES = 5


def _is_reading(stacks: Stacks, stack: int) -> bool:
    if stack < 0 or (site := stacks.site(stack)) < 0:
        return False
    # Waiting for a worker's answer also ends in a socket or a pipe.
    if any("multiprocessing" in frame.file for frame in stacks.walk(stack)[:4]):
        return False
    code = stacks.leaf(site).code or ""
    return bool(_READS.search(code) or _READING_FILES.search(stacks.leaf(stack).file))


def check(case: Case) -> Claim | None:
    samples, load = building_samples(case), host_load(case)
    if samples is None or not samples.weight_ns.sum() or (load and load.cores_are_used_up):
        return None
    on_disk = load and load.samples >= FEWEST_HOST_SAMPLES and load.disk_wait_share > 0.5
    stacks = case.recording.stacks
    reading = [stack for stack in np.unique(samples.stack).tolist() if _is_reading(stacks, stack)]
    reads = samples if on_disk else samples.take(np.isin(samples.stack, reading))
    waiting = waiting_share(reads) or 0
    if waiting * int(reads.weight_ns.sum()) < 0.5 * int(samples.weight_ns.sum()):
        return None
    share = case.share(Cause.INPUT)
    if not case.loses_real_time(share):
        return None
    return Claim(
        f"Building a batch waits for reads: the CPU is idle for {waiting:.0%} of them.",
        ["Copy the data to a local disk, or pack it into fewer, larger files."],
        case.where(dict(sum_by(reads.stack, reads.weight_ns))),
        {
            "off_cpu_share": round(waiting, 2),
            "disk_wait_share": load.disk_wait_share if load else None,
        },
        {Cause.INPUT: share},
    )


RULE = Rule(
    "slow-storage",
    "waiting for storage",
    problem="Batches are late because reads from a disk or a network are slow.",
    evidence="An input wait with cores to spare, most of it spent off the CPU on lines that read, "
    "or with the job's processes blocked on a disk. It needs a live run.",
    remedy="A local copy of the data, or fewer and larger files.",
    check=check,
)
