"""Tells from its last stack samples whether a job has stopped moving."""

from dataclasses import dataclass

import numpy as np

from whyidle.account.machine import GpuView, mean
from whyidle.account.steps import step_times
from whyidle.model.cause import Cause
from whyidle.model.recording import Recording, Samples, Standstill
from whyidle.model.stacks import Stacks
from whyidle.readers.known_code import known_purpose, waits_for_worker

LEAST_STILL_S = 20
LEAST_STILL_AT_START_S = 45
LEAST_STILL_ATTACHED_S = 4
STEPS_WAITED, PAUSES_WAITED = 5, 1.5
SAME_PLACE = 0.97  # A wait with a timeout wakes now and then.
MOST_IDLE_CORES = 0.05  # For each process, with the threads that trackers and whyidle keep.
SPINNING_PERCENT = 95


@dataclass
class Stuck:
    process: Standstill
    stack: int | None  # None if it has ended, or never lets go of the GIL.


@dataclass
class Hang:
    seconds: float
    ranks: list[Stuck]
    workers: list[Stuck]


def hang_of(recording: Recording, views: list[GpuView]) -> Hang | None:
    ranks = [each for each in recording.standstills if each.worker_of is None]
    sampled = [each.samples.at_ns for each in ranks if len(each.samples)]
    if not sampled or recording.job is None:
        return None
    to_ns, least_ns = max(int(each[-1]) for each in sampled), _least_still_ns(recording)
    since_ns = min(int(each[0]) for each in sampled)
    is_attached = any(each.attached for each in recording.processes)
    from_ns = since_ns if is_attached else to_ns - least_ns
    if to_ns - since_ns < least_ns:
        return None
    hang = Hang((to_ns - since_ns) / 1e9, [], [])
    # A collective keeps a core and the GPU busy while it waits.
    spins = len(ranks) > 1 and _gpus_spin(views, from_ns)
    for process in recording.standstills:
        samples = process.samples.take(process.samples.at_ns > from_ns)
        is_there = len(samples) and samples.at_ns[-1] > to_ns - least_ns / 2
        if process.worker_of is not None and not (is_there and (samples.timed == 1).any()):
            continue
        stack = _still_stack(samples, recording.stacks, spins) if is_there else None
        if is_there and stack is None:
            return None
        (hang.ranks if process.worker_of is None else hang.workers).append(Stuck(process, stack))
    host = recording.job.host.take(recording.job.host.at_ns >= from_ns)
    if len(host) < 2:
        return None
    cores = int(host.cpu_ns[-1] - host.cpu_ns[0]) / int(host.at_ns[-1] - host.at_ns[0])
    # Work in another process, such as a compiler, may be what the job is waiting for.
    most_cores = len(ranks) * (1.3 if spins else 0) + MOST_IDLE_CORES * len(recording.standstills)
    is_reading = host.read_bytes[-1] - host.read_bytes[0] > 2**20
    return None if cores > most_cores or is_reading else hang


def _least_still_ns(recording: Recording) -> int:
    if any(each.attached for each in recording.processes):
        return LEAST_STILL_ATTACHED_S * 10**9
    run = recording.leading_run
    if run is None or len(run.steps) < 2:
        return LEAST_STILL_AT_START_S * 10**9
    times = step_times(run)
    moving_ns = sum(
        times.hooked_ns[each] for each in (Cause.EVALUATION, Cause.ROLLOUT, Cause.COMPILE)
    )
    longest_ns = (times.total_ns - moving_ns)[1:].max()
    usual_ns = np.median(times.total_ns[1:])
    return int(max(LEAST_STILL_S * 1e9, STEPS_WAITED * usual_ns, PAUSES_WAITED * longest_ns))


def _still_stack(samples: Samples, stacks: Stacks, spins: bool) -> int | None:
    numbers, counts = np.unique(samples.stack, return_counts=True)
    stack = int(numbers[counts.argmax()])
    frames = stacks.walk(stack)
    if counts.max() < (1 if spins else SAME_PLACE) * len(samples):
        return None
    if any(known_purpose(each) == Cause.COMPILE for each in frames):
        return None
    # Slow reads or saves wait on one line too, but their thread wakes between two of them.
    has_woken = ((samples.timed == 1) & (samples.cpu_ns > 0))[1:].sum() > 1
    return None if has_woken and not (spins or any(map(waits_for_worker, frames))) else stack


def _gpus_spin(views: list[GpuView], from_ns: int) -> bool:
    own = [each.gpu.samples for each in views if each.used_by_job is not False]
    busy = [mean(each.utilization_percent[each.at_ns >= from_ns]) or 0 for each in own]
    return max(busy, default=0) >= SPINNING_PERCENT
