"""Reads and judges many files side by side, and sorts them into jobs."""

import concurrent.futures
import contextlib
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from whyidle import readers
from whyidle.diagnose.detail import devices_to_draw, joined, of_device
from whyidle.diagnose.examine import Examined, examine
from whyidle.diagnose.verdict import conclude
from whyidle.model.detail import Detail
from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.report import Report
from whyidle.model.stacks import Stacks
from whyidle.readers import archives
from whyidle.readers.smi import Text

QUIET_S = 2.0
LEAST_PARALLEL_BYTES = 2**21
MOST_WORKERS = 8
# Ranks of a pipeline run different layers, and still share many operators.
LEAST_LIKENESS = 0.4
MOST_ERRORS_NOTED = 3

Say = Callable[[str], None]


@dataclass
class File:
    path: Path
    examined: Examined
    key: tuple[object, ...]  # The same for all the files of one job.
    traits: frozenset[int]  # Checksums of its operators' names.
    time_ns: int
    recording: Recording | None  # Let go of, where there are many files.
    unpacked: archives.Unpacked | None = None  # Keeps it on the disk, if it came in an archive.

    @property
    def stacks(self) -> Stacks | None:
        return self.recording.stacks if self.recording else None

    @property
    def ranks(self) -> set[int]:
        return {each.process.rank for each in self.examined.accounts}


def explain(paths: Sequence[Path], say: Say = lambda _: None) -> Report:
    return explain_in_detail(paths, say)[0]


def explain_in_detail(
    paths: Sequence[Path], say: Say
) -> tuple[Report, Callable[[], Detail | None]]:
    jobs = read_jobs(paths, say)
    report, *others = reports = [conclude([file.examined for file in job]) for job in jobs]
    for job, each in zip(jobs, reports, strict=True) if others else ():
        each.files = [archives.as_given(str(file.path)) for file in job]
    report.other_jobs = others

    def get_detail() -> Detail | None:
        details = []
        for device in devices_to_draw(report):
            chosen = next(file for file in jobs[0] if device.rank in file.ranks)
            file = chosen if chosen.recording else _read(chosen.path)
            if isinstance(file, File) and file.recording is not None:
                details.append(of_device(file.recording, file.examined, device, report))
        return joined(details)

    return report, get_detail


def read_jobs(paths: Sequence[Path], say: Say) -> list[list[File]]:
    """The job with the most files first; of saved runs, the newest."""
    unpacked = archives.Unpacked()
    files = readers.with_archives_unpacked(readers.files_in(paths), unpacked)
    outcomes = (
        [_read(files[0], _Progress(files, say).of_bytes)]
        if len(files) == 1
        else _read_all(files, say)
    )
    read = [each for each in outcomes if isinstance(each, File)]
    errors = [each for each in outcomes if isinstance(each, InputError)]
    texts = {
        path: each for path, each in zip(files, outcomes, strict=True) if isinstance(each, Text)
    }
    if not read:
        if errors:
            raise errors[0]
        return [[_file(files[0], readers.read_texts(files[0], list(texts.values())))]]
    for path, text in texts.items():
        try:
            readers.read_texts(path, [text])
        except InputError as error:
            errors.append(error)
        else:
            raise InputError(
                f"{path} is nvidia-smi's text, and cannot be joined to a trace. Give it alone."
            )
    for each in read:
        each.unpacked = unpacked
    jobs = _sorted_into_jobs(read)
    notes = [f"Left out: {error}" for error in errors[:MOST_ERRORS_NOTED]]
    if len(errors) > MOST_ERRORS_NOTED:
        notes.append(f"{len(errors) - MOST_ERRORS_NOTED} more files could not be read.")
    jobs[0][0].examined.notes[:0] = notes
    return jobs


def _read(path: Path, on_read: Callable[[int], None] = lambda _: None) -> File | Text | InputError:
    try:
        recording = readers.read_file(path, on_read)
    except InputError as error:
        return error
    return recording if isinstance(recording, Text) else _file(path, recording)


def _file(path: Path, recording: Recording) -> File:
    examined, job = examine(recording), recording.job
    world = max((each.world_size or 0 for each in recording.processes), default=0)
    timelines = [each.timeline for each in recording.processes[:1] if each.timeline and not job]
    names = [name for each in timelines for name in each.names]
    steps = sorted(name for name in names if name.startswith("ProfilerStep#"))
    traits = frozenset(
        zlib.crc32(name.encode(errors="replace")) for name in names if "::" in name[:20]
    )
    starts_ns = [int(each.host.start_ns[0]) for each in timelines if len(each.host)]
    key: tuple[object, ...] = (world, steps[:1] and steps[0])
    if job:
        is_part = len(recording.processes) < world
        key = (world, recording.processes[0].job_key) if is_part else (path,)
        starts_ns = [job.started_unix_ns]
    return File(
        path, examined, tuple(map(str, key)), traits, starts_ns[0] if starts_ns else 0, recording
    )


def _read_small(path: Path) -> File | Text | InputError:
    file = _read(path)
    if isinstance(file, File):
        file.recording = None
        file.examined.drop_events()
    return file


def _read_all(files: list[Path], say: Say) -> list[File | Text | InputError]:
    progress = _Progress(files, say)
    workers = min(len(files), MOST_WORKERS, _cores())
    # Standard input cannot be handed on.
    is_worth_it = (
        workers > 1 and progress.total_bytes >= LEAST_PARALLEL_BYTES and Path("-") not in files
    )
    with (
        concurrent.futures.ProcessPoolExecutor(workers)
        if is_worth_it
        else contextlib.nullcontext() as pool
    ):
        try:
            return list(
                progress.of_files(pool.map(_read_small, files) if pool else map(_read_small, files))
            )
        except concurrent.futures.BrokenExecutor as error:
            raise InputError(
                "A reader was killed, as when memory runs out. Give fewer files."
            ) from error


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _sorted_into_jobs(files: list[File]) -> list[list[File]]:
    """Clocks only choose between jobs that are otherwise alike."""
    jobs: list[tuple[list[File], set[int]]] = []
    for file in sorted(files, key=lambda each: (min(each.ranks, default=0), -each.time_ns)):

        def likeness(other: File, file: File = file) -> float:
            either = len(file.traits | other.traits)
            return round(len(file.traits & other.traits) / either, 1) if either else 1

        open_to_it = [
            job
            for job in jobs
            if job[0][0].key == file.key and not job[1] & file.ranks and file.ranks
            if likeness(job[0][0]) >= LEAST_LIKENESS
        ]
        if not open_to_it:
            jobs.append(([], set()))
        members, ranks = min(
            open_to_it,
            key=lambda job: (-likeness(job[0][0]), abs(job[0][0].time_ns - file.time_ns)),
            default=jobs[-1],
        )
        members.append(file)
        ranks |= file.ranks

    def order(job: list[File]) -> tuple[int, int]:
        return 0 if job[0].examined.job else -len(job), -job[0].time_ns

    return sorted((members for members, _ in jobs), key=order)


class _Progress:
    """A line now and then, once a read has proved long."""

    def __init__(self, files: list[Path], say: Say) -> None:
        self.total_bytes = sum(each.stat().st_size for each in files if each.is_file())
        self._files = len(files)
        self._say = say
        self._due_s = time.monotonic() + QUIET_S

    def _tell(self, text: str) -> None:
        if time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + QUIET_S
            self._say(text)

    def of_bytes(self, read_bytes: int) -> None:
        total = f" of {self.total_bytes / 1e6:,.0f}" * bool(self.total_bytes)
        self._tell(f"read {read_bytes / 1e6:,.0f}{total} MB")

    def of_files(
        self, outcomes: Iterator[File | Text | InputError]
    ) -> Iterator[File | Text | InputError]:
        for number, outcome in enumerate(outcomes, 1):
            self._tell(f"read {number:,} of {self._files:,} files")
            yield outcome
