"""Joins the journals and the profiler windows of a watched job into a Recording."""

import linecache
import statistics
from pathlib import Path

import numpy as np

from whyidle.model.cause import Cause
from whyidle.model.errors import InputError
from whyidle.model.recording import (
    DeviceEnds,
    Job,
    Loader,
    Phase,
    Process,
    Reading,
    Recording,
    Run,
    Samples,
    Settings,
    Spans,
    Steps,
)
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import HostKind, Lines, Timeline
from whyidle.model.trial import FixState
from whyidle.probe.core import records
from whyidle.readers import kineto, source, tensorflow
from whyidle.readers.feeding import feeding_stacks
from whyidle.readers.journal import Edit, Journal


def read(folder: Path, job: Job, edit: Edit = iter) -> Recording:
    linecache.checkcache()
    stacks = Stacks()
    journals = [Journal(path, stacks, edit) for path in sorted(folder.glob("*.jsonl"))]
    notes = list(dict.fromkeys(text for each in journals for text in each.notes))
    trainers = _one_job([each for each in journals if each.role and each.steps], notes)
    processes: list[Process] = []
    for rank, trainer in trainers:
        workers = [
            each
            for each in journals
            if each.role == "worker"
            and (each.who.parent_pid == trainer.who.pid or len(trainers) == 1)
            and all(sample.at_ns > trainer.since_ns for sample in each.all(records.Sample)[-1:])
        ]
        run = _run(trainer, workers, stacks)
        notes += [] if processes else _fix_notes(run.fixes)
        group = trainer.who.world_size, trainer.who.job_key, trainer.who.python
        processes.append(Process(rank, _window(trainer, stacks, notes), run, None, *group))
    return Recording(stacks, processes, job, notes, None if processes else _why_no_steps(folder))


def _one_job(trainers: list[Journal], notes: list[str]) -> list[tuple[int, Journal]]:
    """The process that trained longest, and those that trained beside it, by rank."""

    def period(journal: Journal) -> range:
        return range(journal.steps[0].end_ns, journal.steps[-1].end_ns + 1)

    longest = max(map(period, trainers), key=len, default=range(0))
    together = [
        each
        for each in trainers
        if period(each).start < longest.stop and longest.start < period(each).stop
    ]
    if len(together) < len(trainers):
        notes.append(f"{len(trainers)} processes trained in turn. This is the longest training.")
    together.sort(key=lambda each: each.who.pid)
    ranks = [each.who.rank for each in together if each.who.rank is not None]
    if len(set(ranks)) < len(together):
        return list(enumerate(together))
    return sorted(zip(ranks, together, strict=True), key=lambda pair: pair[0])


def _fix_notes(fixes: list[FixState]) -> list[str]:
    working = [f"{fix.name}={fix.value}" for fix in fixes if not fix.obstacle]
    notes = [f"In force: {', '.join(working)}."] if working else []
    if "cuda_graph=true" in working:
        notes.append("cuda_graph records and checks its graphs, which counts as compiling.")
    return notes + [f"{fix.describe(f'{fix.name}={fix.value}')}." for fix in fixes if fix.obstacle]


def _why_no_steps(folder: Path) -> str:
    versions = [path.name.removeprefix("python-") for path in folder.glob("python-*")]
    if not versions:
        return (
            "The probe never loaded. Python skips it under -I, -E or -S, when the command "
            "replaces PYTHONPATH (append to it instead), and in a container that the command "
            "starts (run whyidle inside)."
        )
    if all(tuple(map(int, version.split("."))) < (3, 6) for version in versions):
        return f"The job runs on Python {versions[0]}, and the probe needs 3.6 or later."
    if not any(folder.glob("framework-*")):
        return "No training step was seen: no process that loaded the probe imported a framework."
    return "No training step was seen: the job ended before any update of the weights."


def _run(trainer: Journal, workers: list[Journal], stacks: Stacks) -> Run:
    spans, calls = trainer.all(records.Span), trainer.all(records.TrainingCall)
    batches_ns = [batch.took_ns for each in workers for batch in each.all(records.WorkerBatch)]
    loaders = [trainer.convert(each.fields, Loader) for each in trainer.all(records.Loader)]
    model_calls = {trainer.stack(each.stack) for each in calls if each.takes_batch}
    # Steps that were inferred before an optimizer showed itself were part of its first.
    announced = [each for each in trainer.steps if not each.inferred] or trainer.steps
    steps = Steps.from_rows([each[1:] for each in announced])
    for window in trainer.all(records.Window)[-1:]:  # Only the last one is kept.
        earlier = (steps.phase == Phase.PROFILED) & (steps.end_ns < window.opened_ns)
        steps.phase[earlier] = Phase.RECOVERING
    helpers = _samples(trainer, records.HelperSample)
    fixes = {each.name: each for each in trainer.all(records.FixState)}.values()
    return Run(
        steps=steps,
        spans=_spans(trainer, [each for each in spans if each.cause != "restart"]),
        restarts=_spans(
            trainer, [s._replace(cause="input") for s in spans if s.cause == "restart"]
        ),
        samples=Samples.from_rows(_samples(trainer)),
        worker_samples=Samples.from_rows([row for w in workers for row in _samples(w)] + helpers),
        worker_batch_ns=int(statistics.median(batches_ns)) if batches_ns else None,
        loaders=loaders,
        readings=[
            Reading(each.at_ns, trainer.convert(each.fields, Settings))
            for each in trainer.all(records.Settings)
        ],
        training_stacks=sorted({trainer.stack(each.stack) for each in calls}),
        feeding_stacks=feeding_stacks(stacks, model_calls, user_code_only=bool(loaders)),
        epoch_starts_ns=[each.start_ns for each in trainer.all(records.Epoch)],
        device_ends=DeviceEnds.from_rows(trainer.all(records.DeviceEnd)),
        fixes=[FixState(*each._replace(stack=trainer.stack(each.stack))) for each in fixes],
    )


def _spans(journal: Journal, spans: list[records.Span]) -> Spans:
    rows = [(Cause[each.cause.upper()], *each[1:-1], journal.stack(each.stack)) for each in spans]
    return Spans.from_rows(rows)


def _samples(journal: Journal, kind: type[records.Sample] = records.Sample) -> list[records.Sample]:
    return [each._replace(stack=journal.stack(each.stack)) for each in journal.all(kind)]


def _window(trainer: Journal, stacks: Stacks, notes: list[str]) -> Timeline | None:
    """The last of them, on the probe's clock."""
    if not trainer.all(records.Window):
        return None
    window = trainer.all(records.Window)[-1]
    folder = trainer.path.with_name(window.folder)
    try:
        if (trace := folder / "kineto.json").exists():
            with source.opened(trace) as file:
                timeline = kineto.read(file, stacks).processes[0].timeline
        else:
            timeline = tensorflow.read_window(folder)
    except (OSError, InputError) as error:
        notes.append(f"The profiler window was lost: its trace {error}")
        return None
    assert timeline is not None
    host, log = timeline.host, np.array(window.lines, dtype=np.int64)
    timeline.lines = Lines(log[0::2].copy(), trainer.stacks(log[1::2]))
    is_unix = len(host) and host.start_ns[0] > window.unix_offset_ns
    shift_ns = -window.unix_offset_ns if is_unix else window.opened_ns
    marks = host.take(host.kind == HostKind.ANNOTATION)
    if timeline.graph_runtime and len(marks):  # The probe has put its own time in the name.
        shift_ns = int(timeline.names[marks.name[0]].rpartition("_")[2]) - int(marks.start_ns[0])
    for events in (host, timeline.device):
        events.start_ns += shift_ns
        events.end_ns += shift_ns
    return timeline
