"""The speed-up with a faster GPU, a faster CPU or more cores, by replaying what was recorded."""

import functools
import math

from whyidle.account.ceilings import TIMED_CAUSES, Ceilings
from whyidle.account.host_load import HostLoad
from whyidle.account.result import Account
from whyidle.account.steps import step_times
from whyidle.model.cause import Cause
from whyidle.model.recording import Run, Samples
from whyidle.model.report import WhatIf

LEAST_STARVED_SHARE = 0.1  # With this much waiting for them, the workers set the pace.
# These run the model, and so gain as a step does.
WITH_THE_MODEL = (Cause.EVALUATION,)


def what_if(account: Account, ceilings: Ceilings, load: HostLoad | None) -> WhatIf | None:
    if not (account.on_gpu and ceilings.can_replay):
        return None
    run = account.process.run
    step = functools.partial(_step, account, run, ceilings) if run else ceilings.replayed_share
    now = step(1, 1)

    def speedup(gpu_speed: float, host_speed: float) -> float:
        return round(now / step(gpu_speed, host_speed), 2)

    # With more cores, the job's threads no longer queue for one. It gets no more workers.
    queueing = load and min(1 + load.waiting_threads / max(load.busy_cores, 0.1), 2)
    cores = speedup(1, queueing) if queueing and run else None
    return WhatIf(speedup(2, 1), speedup(math.inf, 1), speedup(1, 2), cores)


def _step(account: Account, run: Run, ceilings: Ceilings, gpu: float, host: float) -> float:
    """Return a step's time at these speeds, as a share of its time now.

    The window has too few steps for input and saves, so those come from the whole run.
    """
    times = step_times(run)
    span_ns = float(times.total_ns[times.steady].mean())
    hooked = {c: float(ns[times.steady].mean()) / span_ns for c, ns in times.hooked_ns.items()}
    exposed = {each: account.share(each) for each in TIMED_CAUSES}
    rest, pauses = 1 - sum(exposed.values()), sum(exposed.pop(each) for each in WITH_THE_MODEL)
    has_workers = any(each.workers for each in run.loaders)
    building = run.worker_samples if has_workers else run.samples.take(run.samples.timed == 1)
    input_time = 1 - _running_share(building) * (1 - 1 / host)
    pace = 0.0
    if has_workers:
        workers, batches = max(n.workers for n in run.loaders), account.throughput.batches_per_step
        pace = (run.worker_batch_ns or 0) * (batches or 1) / workers / span_ns
        usual = rest + exposed[Cause.INPUT]
        # The rest of the input time, such as freeing a large batch, is the training process's own.
        is_starved = min(hooked[Cause.INPUT], exposed[Cause.INPUT]) > LEAST_STARVED_SHARE
        pace = usual if is_starved else min(pace, usual)
        exposed[Cause.INPUT] *= not is_starved
        hooked[Cause.INPUT] = exposed[Cause.INPUT]
    own = {c: max(hooked.get(c, 0), share) for c, share in exposed.items()}
    hidden = sum(own.values()) - sum(exposed.values())  # Behind the GPU's work.
    own_now = sum(each * (input_time if c == Cause.INPUT else 1 / host) for c, each in own.items())
    step = max(
        rest * ceilings.replayed_share(gpu, host) + max(own_now - hidden, 0),
        rest * ceilings.replayed_share(math.inf, host) + own_now,
        pace * input_time,
    )
    now = rest + sum(account.share(each) for each in exposed)
    return step * (1 + pauses / now)


def _running_share(samples: Samples) -> float:
    """Return the part of these samples' time that a faster CPU shortens."""
    known = samples.take(samples.cpu_ns >= 0)
    asleep = known.weight_ns - known.cpu_ns
    # A thread that only queued for a core ran for part of each sample.
    return 1 - int(asleep[known.cpu_ns < known.weight_ns / 5].sum()) / max(
        int(known.weight_ns.sum()), 1
    )
