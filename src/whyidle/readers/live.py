"""Joins the journals and the profiler windows of a watched job into a Recording."""

import bisect
import linecache
import statistics
from pathlib import Path

import numpy as np

from whyidle.model.cause import Cause
from whyidle.model.errors import InputError
from whyidle.model.recording import (
    Change,
    DeviceEnds,
    Job,
    Loader,
    Memory,
    Phase,
    Process,
    Reading,
    Recording,
    Rollouts,
    Run,
    Samples,
    Settings,
    Spans,
    Steps,
)
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import HostKind, Lines, Modules, Timeline
from whyidle.model.trial import FixState
from whyidle.probe.core import records
from whyidle.probe.core.steps import MODEL_CALL
from whyidle.readers import kineto, source, tensorflow
from whyidle.readers.controls import controls_of
from whyidle.readers.feeding import feeding_stacks
from whyidle.readers.journal import Edit, Journal
from whyidle.readers.standstills import standstills_of
from whyidle.readers.surroundings import add_surroundings

FEWEST_WORKER_BATCHES = 8


def read(folder: Path, job: Job, edit: Edit = iter) -> Recording:
    linecache.checkcache()
    stacks = Stacks()
    journals = [Journal(path, stacks, edit) for path in sorted(folder.glob("*.jsonl"))]
    notes = list(dict.fromkeys(text for each in journals for text in each.notes))
    trainings = _trainings([each for each in journals if each.role and each.steps])
    processes, *others = [
        [
            _process(rank, each, journals, len(trainers) == 1, stacks, notes)
            for rank, each in trainers
        ]
        for trainers in trainings
    ] or [[]]
    notes += _fix_notes(processes[0].run.fixes) if processes and processes[0].run else []
    obstacle = None if processes else _why_no_steps(folder)
    standstills = [] if job.exit_code == 0 else standstills_of(journals)
    add_surroundings(stacks, processes)
    return Recording(stacks, processes, job, notes, obstacle, None, standstills, others)


def _process(
    rank: int,
    trainer: Journal,
    journals: list[Journal],
    is_alone: bool,
    stacks: Stacks,
    notes: list[str],
) -> Process:
    trainers = {each.who.pid for each in journals if each.role and each.steps}
    workers = [
        each
        for each in journals
        if each.role == "worker"
        and (
            each.who.parent_pid == trainer.who.pid
            or (is_alone and each.who.parent_pid not in trainers)
        )
        and all(sample.at_ns > trainer.since_ns for sample in each.all(records.Sample)[-1:])
    ]
    windows, who = _last_of_each_phase(trainer), trainer.who
    *earlier, latest = [_timeline(trainer, each, stacks, notes) for each in windows] or [None]
    process = Process(rank, latest, _run(trainer, workers, windows, stacks), None, who.world_size)
    assert process.run is not None
    configured = [each.numbers for each in trainer.all(records.Configuration)]
    process.run.controls = controls_of(process.run, stacks, configured[-1] if configured else {})
    process.job_key, process.python = who.job_key, who.python
    process.earlier_timelines = [each for each in earlier if each]
    return process


def _last_of_each_phase(trainer: Journal) -> list[records.Window]:
    changes_ns = [each.at_ns for each in trainer.all(records.Change)]
    windows = trainer.all(records.Window)
    return list({bisect.bisect(changes_ns, each.opened_ns): each for each in windows}.values())


def _trainings(trainers: list[Journal]) -> list[list[tuple[int, Journal]]]:
    """The processes that trained side by side, by rank. The longest training comes first."""

    def period(journal: Journal) -> range:
        return range(journal.steps[0].end_ns, journal.steps[-1].end_ns + 1)

    # A process that only calls a model, beside one that trains, serves that one.
    left = [each for each in trainers if each.steps[-1].inferred != MODEL_CALL] or trainers
    trainings = []
    while left:
        longest = max(map(period, left), key=len)
        together = [
            n for n in left if period(n).start < longest.stop and longest.start < period(n).stop
        ]
        left = [each for each in left if each not in together]
        together.sort(key=lambda each: each.who.pid)
        ranks = [each.who.rank for each in together if each.who.rank is not None]
        ranks = ranks if len(set(ranks)) == len(together) else list(range(len(together)))
        trainings.append(sorted(zip(ranks, together, strict=True), key=lambda pair: pair[0]))
    return trainings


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
            "whyidle's hooks never loaded. Python skips them under -I, -E or -S, when the command "
            "replaces PYTHONPATH (append to it instead), and in a container that the command "
            "starts (run whyidle inside)."
        )
    if all(tuple(map(int, version.split("."))) < (3, 6) for version in versions):
        return f"The job runs on Python {versions[0]}, and whyidle needs 3.6 or later."
    if not any(folder.glob("framework-*")):
        return "No training step was seen: no process that whyidle watched imported a framework."
    return "No training step was seen: the job neither updated any weights nor called a model."


def _run(
    trainer: Journal, workers: list[Journal], windows: list[records.Window], stacks: Stacks
) -> Run:
    spans, calls = trainer.all(records.Span), trainer.all(records.TrainingCall)
    batches_ns = [batch.took_ns for each in workers for batch in each.all(records.WorkerBatch)]
    loaders = [trainer.convert(each.fields, Loader) for each in trainer.all(records.Loader)]
    model_calls = {trainer.stack(each.stack) for each in calls if each.takes_batch}
    # Steps that were inferred before an optimizer showed itself were part of its first.
    announced = [each for each in trainer.steps if not each.inferred] or trainer.steps
    steps = Steps.from_rows([each[1:] for each in announced])
    opened_ns = np.array([each.opened_ns for each in trainer.all(records.Window)], np.int64)
    is_kept = np.append(np.isin(opened_ns, [each.opened_ns for each in windows]), True)
    is_dropped = ~is_kept[np.searchsorted(opened_ns, steps.end_ns) - 1]
    steps.phase[is_dropped & np.isin(steps.phase, (Phase.PROFILED, Phase.TRACED))] = (
        Phase.RECOVERING
    )
    experience = {each.stack for each in trainer.all(records.Experience)}
    spans = [s._replace(cause="rollout") if s.stack in experience else s for s in spans]
    ends_ns = {each.end_ns for each in spans if each.cause == "rollout"}

    def part_of_input(name: str) -> Spans:
        return _spans(trainer, [s._replace(cause="input") for s in spans if s.cause == name])

    helpers = _samples(trainer, records.HelperSample)
    fixes = {each.name: each for each in trainer.all(records.FixState)}.values()
    pixels = [n.pixels for each in (trainer, *workers) for n in each.all(records.Decoded)]
    return Run(
        steps=steps,
        spans=_spans(trainer, [each for each in spans if each.cause.upper() in Cause.__members__]),
        restarts=part_of_input("restart"),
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
        evaluation_loaders=[
            trainer.convert(each.fields, Loader) for each in trainer.all(records.EvaluationLoader)
        ],
        evaluation_input=part_of_input("evaluation input"),
        worker_cores=[each.cores for worker in workers for each in worker.all(records.WorkerCores)],
        decoded_pixels=int(statistics.median(pixels)) if pixels else None,
        idle_workers=_idle_workers(workers),
        rollouts=Rollouts.from_rows(
            [n for n in trainer.all(records.Rollout) if n.end_ns in ends_ns]
        ),
        memory=Memory.from_rows(trainer.all(records.Memory)),
        changes=[Change(*each) for each in trainer.all(records.Change)],
        import_ns=None if trainer.since_ns else trainer.all(records.Imported)[0].took_ns,
    )


def _idle_workers(workers: list[Journal]) -> float:
    """Return the share of the workers whose first fetch found their stream at its end."""
    counts = [count for each in workers if (count := len(each.all(records.WorkerBatch)))]
    return counts.count(1) / len(counts) if max(counts, default=0) >= FEWEST_WORKER_BATCHES else 0


def _spans(journal: Journal, spans: list[records.Span]) -> Spans:
    rows = [(Cause[each.cause.upper()], *each[1:-1], journal.stack(each.stack)) for each in spans]
    return Spans.from_rows(rows)


def _samples(journal: Journal, kind: type[records.Sample] = records.Sample) -> list[records.Sample]:
    return [each._replace(stack=journal.stack(each.stack)) for each in journal.all(kind)]


def _timeline(
    trainer: Journal, window: records.Window, stacks: Stacks, notes: list[str]
) -> Timeline | None:
    """On the probe's clock."""
    folder = trainer.path.with_name(window.folder)
    try:
        if (trace := folder / "kineto.json").exists():
            with source.opened(trace) as file:
                timeline = kineto.read(file, stacks).processes[0].timeline
        else:
            timeline = tensorflow.read_window(folder)
    except (OSError, InputError) as error:
        notes.append(f"The profiled steps were lost: their trace {error}")
        return None
    assert timeline is not None
    host, log = timeline.host, np.array(window.lines, dtype=np.int64)
    timeline.lines = Lines(log[0::2].copy(), trainer.stacks(log[1::2]))
    later = [each for each in trainer.all(records.Modules) if each.log[0] >= window.opened_ns]
    if later and window.lines and later[0].log[0] <= window.lines[-2]:
        entries = np.array(later[0].log, dtype=np.int64)
        timeline.modules = Modules(
            *later[0][:2], entries[0::2].copy(), entries[1::2].copy(), later[0].recomputed_ns
        )
    is_unix = len(host) and host.start_ns[0] > window.unix_offset_ns
    shift_ns = -window.unix_offset_ns if is_unix else window.opened_ns
    marks = host.take(host.kind == HostKind.ANNOTATION)
    if timeline.graph_runtime and len(marks):  # The probe has put its own time in the name.
        shift_ns = int(timeline.names[marks.name[0]].rpartition("_")[2]) - int(marks.start_ns[0])
    for events in (host, timeline.device):
        events.start_ns += shift_ns
        events.end_ns += shift_ns
    return timeline
