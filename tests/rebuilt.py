"""Makes of a GPU's trace the recording that watching the same job would have given."""

import msgspec
import numpy as np

from whyidle.account import accounts_of
from whyidle.account.gpu import device_marks
from whyidle.account.trace import step_marks
from whyidle.account.track import Track
from whyidle.model import recording as model
from whyidle.model.cause import Cause
from whyidle.model.timeline import MAIN_THREAD, HostKind

REPEATS = 10


def as_live(trace):
    """The trace is the window, and its steps then repeat unprofiled, at the very same pace."""
    process = trace.processes[0]
    timeline, host = process.timeline, process.timeline.host
    index = int(timeline.device.device[0])
    work = timeline.device.take(timeline.device.device == index)
    marks_ns = step_marks(timeline)
    # A cold first step is warm-up in the trace, and would not come again in the job.
    steady_from_ns = accounts_of(trace)[0].profile.judged_ns[0]
    marks_ns = marks_ns[device_marks(timeline, work, marks_ns) >= steady_from_ns]
    host_ns, device_ns = np.diff(marks_ns), np.diff(device_marks(timeline, work, marks_ns))
    fetches = host.take((host.kind == HostKind.INPUT) & (host.thread == MAIN_THREAD))
    fetching = Track.covering(fetches.start_ns, fetches.end_ns).holds(1)
    input_ns = fetching.between(marks_ns[:-1], marks_ns[1:])

    def repeated(column, times=REPEATS + 2):
        return np.tile(column, times)

    # One round of warm-up comes first.
    edges_ns = marks_ns[0] - host_ns.sum() + np.append(0, np.cumsum(repeated(host_ns)))
    rounds = np.repeat(np.arange(REPEATS + 2), len(host_ns))
    phases = np.select([rounds == 0, rounds == 1], [model.Phase.RECOVERING, model.Phase.PROFILED])
    ones, absent = np.ones_like(rounds), np.full_like(rounds, -1)
    counts = (ones, absent, absent, absent, ones, repeated(input_ns), 0 * ones)
    spans = [
        (Cause.INPUT, a, b, b - a, -1)
        for a, b in zip(fetches.start_ns, fetches.end_ns, strict=True)
    ]
    run = model.Run(
        steps=model.Steps(edges_ns[:-1], edges_ns[1:], phases, *counts),
        spans=model.Spans.from_rows(spans),
        restarts=model.Spans.from_rows([]),
        samples=model.Samples.from_rows([]),
        worker_samples=model.Samples.from_rows([]),
        worker_batch_ns=None,
        loaders=[],
        readings=[model.Reading(0, model.Settings(device=f"cuda:{index}"))],
        training_stacks=[],
        feeding_stacks=[],
        device_ends=model.DeviceEnds(edges_ns[1:], np.cumsum(repeated(device_ns))),
    )
    job = model.Job(["python"], int(edges_ns[0]), 8, model.HostSamples.from_rows([]), 0)
    return model.Recording(trace.stacks, [msgspec.structs.replace(process, run=run)], job)
