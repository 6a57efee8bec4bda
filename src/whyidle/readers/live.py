"""Joins the journals and the profiler windows of a watched job into a Recording."""

import linecache
import statistics
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT
from whyidle.model.errors import InputError
from whyidle.model.fixes import SWITCHED_OFF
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
from whyidle.readers import kineto, source, tensorflow
from whyidle.readers.feeding import feeding_stacks
from whyidle.readers.journal import Journal

INFERRED_COLUMN = 3


def read(folder: Path, job: Job) -> Recording:
    linecache.checkcache()
    stacks = Stacks()
    journals = [Journal(path, stacks) for path in sorted(folder.glob("*.jsonl"))]
    notes = list(dict.fromkeys(text for each in journals for (text,) in each.records["note"]))
    trainers = _one_job([each for each in journals if each.who and each.records["step"]], notes)
    notes += _fix_notes(trainers[0][1]) if trainers else []
    processes = []
    for rank, trainer in trainers:
        workers = [
            each
            for each in journals
            if each.who and trainer.who and each.who.role == "worker"
            if each.who.parent_pid == trainer.who.pid or len(trainers) == 1
        ]
        run = _run(trainer, workers, stacks)
        assert trainer.who is not None
        group = trainer.who.world_size, trainer.who.job_key, trainer.who.python
        processes.append(Process(rank, _window(trainer, stacks, notes), run, None, *group))
    return Recording(stacks, processes, job, notes, None if processes else _why_no_steps(folder))


def _one_job(trainers: list[Journal], notes: list[str]) -> list[tuple[int, Journal]]:
    """The process that trained longest, and those that trained beside it, by rank."""

    def period(journal: Journal) -> range:
        return range(journal.records["step"][0][1], journal.records["step"][-1][1] + 1)

    if not trainers:
        return []
    longest = max(map(period, trainers), key=len)
    together = [
        each
        for each in trainers
        if period(each).start < longest.stop and longest.start < period(each).stop
    ]
    if len(together) < len(trainers):
        notes.append(f"{len(trainers)} processes trained in turn. This is the longest training.")
    together.sort(key=lambda each: each.who.pid if each.who else 0)
    ranks = [each.who.rank for each in together if each.who and each.who.rank is not None]
    if len(set(ranks)) < len(together):
        return list(enumerate(together))
    return sorted(zip(ranks, together, strict=True), key=lambda pair: pair[0])


def _fix_notes(trainer: Journal) -> list[str]:
    latest = {f"{name}={value}": obstacle for name, value, obstacle, _ in trainer.records["fix"]}
    working = [fix for fix, obstacle in latest.items() if not obstacle]
    notes = [f"In force: {', '.join(working)}."] * bool(working)
    if "cuda_graph=true" in working:
        notes.append("cuda_graph records and checks its graphs, which counts as compiling.")
    return notes + [
        f"{fix} {'' if obstacle.startswith(SWITCHED_OFF) else 'had no effect: '}{obstacle}."
        for fix, obstacle in latest.items()
        if obstacle
    ]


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
    records = trainer.records
    spans = [
        (Cause[cause.upper()], *rest) for cause, *rest in records["span"] if cause != "restart"
    ]
    restarts = [(Cause.INPUT, *rest) for cause, *rest in records["span"] if cause == "restart"]
    helpers = [
        (at_ns, weight_ns, ABSENT, 0, trainer.stack(stack), True, True)
        for at_ns, weight_ns, stack in records["helper"]
    ]
    fetches_ns = [took_ns for each in workers for (took_ns,) in each.records["fetch"]]
    loaders = [_with_stacks(trainer, facts, Loader) for (facts,) in records["loader"]]
    model_calls = {trainer.stack(stack) for (stack,) in records["forward"]}
    steps = _steps(records["step"])
    for _, opened_ns, _ in records["profile"][-1:]:  # Only the last window is kept.
        steps.phase[(steps.phase == Phase.PROFILED) & (steps.end_ns < opened_ns)] = Phase.RECOVERING
    return Run(
        steps=steps,
        spans=_spans(trainer, spans),
        restarts=_spans(trainer, restarts),
        samples=Samples.from_rows(_samples(trainer)),
        worker_samples=Samples.from_rows([row for w in workers for row in _samples(w)] + helpers),
        worker_batch_ns=int(statistics.median(fetches_ns)) if fetches_ns else None,
        loaders=loaders,
        readings=[
            Reading(at_ns, _with_stacks(trainer, facts, Settings))
            for at_ns, facts in records["settings"]
        ],
        training_stacks=sorted(model_calls | {trainer.stack(s) for (s,) in records["backward"]}),
        feeding_stacks=feeding_stacks(stacks, model_calls, user_code_only=bool(loaders)),
        epoch_starts_ns=[at_ns for (at_ns,) in records["epoch"]],
        device_ends=DeviceEnds.from_rows(records["device_end"]),
    )


def _steps(records: list[list[int]]) -> Steps:
    # Steps that were inferred before an optimizer showed itself were part of its first.
    announced = [row for row in records if not row[INFERRED_COLUMN]] or records
    return Steps.from_rows(
        [row[:INFERRED_COLUMN] + row[INFERRED_COLUMN + 1 :] for row in announced]
    )


def _with_stacks(journal: Journal, facts: dict[str, Any], kind: type[Any]) -> Any:
    """Fields whose names end in `_at` hold stacks."""

    def renumbered(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [renumbered(name, each) for each in value]
        if isinstance(value, dict):
            return {key: renumbered(key, each) for key, each in value.items()}
        return journal.stack(value) if name.endswith("_at") else value

    return msgspec.convert(renumbered("", facts), kind)


def _spans(journal: Journal, rows: list[Any]) -> Spans:
    spans = Spans.from_rows(rows)
    spans.stack = journal.stacks(spans.stack)
    return spans


def _samples(journal: Journal) -> list[tuple[int, ...]]:
    return [
        (at_ns, weight_ns, cpu_ns, delay_ns, journal.stack(stack), timed, close)
        for at_ns, weight_ns, cpu_ns, delay_ns, stack, timed, close in journal.records["sample"]
    ]


def _window(trainer: Journal, stacks: Stacks, notes: list[str]) -> Timeline | None:
    if trainer.records["profile"]:
        return _graph_window(trainer, notes)
    offsets_ns = dict(map(tuple, trainer.records["window"]))
    if "closed" not in offsets_ns:
        return None
    try:
        with source.opened(trainer.path.with_suffix(".trace.json")) as file:
            timeline = kineto.read(file, stacks).processes[0].timeline
    except (OSError, InputError) as error:
        notes.append(f"The profiler window was lost: its trace {error}")
        return None
    assert timeline is not None
    _shift(timeline, -offsets_ns["open"])
    log = np.array(trainer.records["lines"][0][0], dtype=np.int64)
    timeline.lines = Lines(log[0::2].copy(), trainer.stacks(log[1::2]))
    return timeline


def _shift(timeline: Timeline, by_ns: int) -> None:
    for events in (timeline.host, timeline.device):
        events.start_ns += by_ns
        events.end_ns += by_ns


def _graph_window(trainer: Journal, notes: list[str]) -> Timeline | None:
    """The last of them, on the probe's clock."""
    folder, opened_ns, unix_offset_ns = trainer.records["profile"][-1]
    try:
        timeline = tensorflow.read_window(trainer.path.with_name(folder))
    except (OSError, InputError) as error:
        notes.append(f"The profiler window was lost: its trace {error}")
        return None
    host = timeline.host
    marks = host.take(host.kind == HostKind.ANNOTATION)
    if len(marks):
        _shift(
            timeline, int(timeline.names[marks.name[0]].rpartition("_")[2]) - int(marks.start_ns[0])
        )
    else:
        is_unix = len(host) and host.start_ns[0] > unix_offset_ns
        _shift(timeline, -unix_offset_ns if is_unix else opened_ns)
    return timeline
