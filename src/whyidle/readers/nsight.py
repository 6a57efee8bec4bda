"""Reads Nsight Systems' SQLite exports. They hold the job's environment, which is never read."""

import contextlib
import re
import shlex
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from whyidle.model.columns import ABSENT
from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import Gpu
from whyidle.readers.event_table import EventTable, Numbering, Rows
from whyidle.readers.source import Source

ROWS_AT_ONCE = 100_000
KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
NO_CUDA = (
    "The export has no CUDA activity, so it cannot say what the GPU did. Record with "
    "nsys profile --trace=cuda,nvtx."
)
NO_OPERATORS = (
    "Without operators in the trace, time between CUDA calls is unexplained. Record with "
    "nsys profile --pytorch=autograd-nvtx, or use whyidle run."
)

_TEXT = "(SELECT value FROM StringIds WHERE id = {})"
# A global id holds the process in its second 24 bits, and the thread in its first.
_ON_HOST = "globalTid >> 24, globalTid & 0xFFFFFF, NULL"
_ON_DEVICE = "globalPid >> 24, streamId, deviceId"
_COPY = (
    "'Memcpy ' || CASE copyKind WHEN 1 THEN 'HtoD' WHEN 2 THEN 'DtoH' ELSE 'DtoD' END"
    " || CASE WHEN srcKind = 0 OR dstKind = 0 THEN ' (Pageable)' ELSE '' END"
)
# For each table: its category in the PyTorch profiler's terms, its name, place and correlation.
TABLES = {
    KERNELS: ("kernel", _TEXT.format("demangledName"), _ON_DEVICE, "correlationId"),
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": ("kernel", "'CUDA graph'", _ON_DEVICE, "correlationId"),
    "CUPTI_ACTIVITY_KIND_MEMCPY": ("gpu_memcpy", _COPY, _ON_DEVICE, "correlationId"),
    "CUPTI_ACTIVITY_KIND_MEMSET": ("gpu_memset", "'Memset'", _ON_DEVICE, "correlationId"),
    "CUPTI_ACTIVITY_KIND_RUNTIME": (
        "cuda_runtime",
        _TEXT.format("nameId"),
        _ON_HOST,
        "correlationId",
    ),
    "NVTX_EVENTS": ("operator", f"coalesce(text, {_TEXT.format('textId')})", _ON_HOST, "NULL"),
}
_NVTX_DETAILS = re.compile(r", (seq|op_id|sizes|stashed seq) ?= ?.*", re.DOTALL)
_STEP = re.compile(r"(?:train(?:ing)?[_ ])?(?:step|iter|iteration)[ _#:=]*(\d{0,9})", re.IGNORECASE)
_FETCH = re.compile(r"data[_ ]?load(ing|er)?|(get|load|next|fetch)[_ ]?(batch|data)", re.IGNORECASE)


def looks_like(head: bytes) -> bool:
    return head.startswith(b"SQLite format 3\0")


def refuse_report(path: Path) -> None:
    if path.suffix in (".nsys-rep", ".qdrep"):
        export = shlex.join(
            [
                "nsys",
                "export",
                "--type",
                "sqlite",
                "--output",
                str(path.with_suffix(".sqlite")),
                str(path),
            ]
        )
        raise InputError(f"is in Nsight Systems' own format. Export it, and explain that: {export}")


def read(source: Source, stacks: Stacks) -> Recording:
    try:
        with _on_disk(source) as path:
            address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
            with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                database.text_factory = lambda raw: raw.decode(errors="replace")
                return _read(database, stacks)
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"is a cut or damaged Nsight Systems export ({error}). Export it again."
        ) from error


@contextlib.contextmanager
def _on_disk(source: Source) -> Iterator[Path]:
    if source.plain_path:
        yield source.plain_path
        return
    with tempfile.NamedTemporaryFile(prefix="whyidle-") as copy:
        copy.writelines(source.chunks())
        copy.flush()
        yield Path(copy.name)


def _read(database: sqlite3.Connection, stacks: Stacks) -> Recording:
    # Not views, whose queries might never end.
    tables = {
        name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    }
    if "StringIds" not in tables:
        raise InputError("is an SQLite database, but not an export of Nsight Systems.")
    numbering, parts = Numbering(), [Rows.from_rows([])]
    for name, (category, label, place, correlation) in TABLES.items():
        if name in tables:
            query = (
                f"SELECT start, end, {correlation}, {label}, {place} FROM {name} WHERE end >= start"
            )
            found = database.execute(query)
            while rows := found.fetchmany(ROWS_AT_ONCE):
                parts.append(_rows(rows, category, numbering))
    gpus = []
    if "TARGET_INFO_GPU" in tables:
        listed = database.execute(
            "SELECT id, name, computeMajor, computeMinor FROM TARGET_INFO_GPU"
        )
        gpus = [
            Gpu(int(index), str(name), (int(a or 0), int(b or 0))) for index, name, a, b in listed
        ]
    table = EventTable(Rows.joined(parts), numbering)
    if table.is_empty or not any(name.startswith("CUPTI") for name in tables & TABLES.keys()):
        return Recording(stacks, [], obstacle=NO_CUDA)
    has_operators = any(
        "::" in name for category, name in numbering.labels.keys if category == "operator"
    )
    return Recording(
        stacks, table.processes(0, gpus, stacks), notes=[NO_OPERATORS] * (not has_operators)
    )


def _rows(rows: list[tuple[object, ...]], category: str, numbering: Numbering) -> Rows:
    starts, ends, correlations, names, pids, threads, devices = zip(*rows, strict=True)
    if category == "operator":
        names = tuple(map(_range_name, names))
    # A device's row is apart from its process's, and each process numbers its own calls.
    owners = [f"{pid}:{device}" for pid, device in zip(pids, devices, strict=True)]
    process = np.array([pid or 0 for pid in pids], np.int64) & 0xFFFFFF
    call = np.array([ABSENT if each is None else each for each in correlations], np.int64)
    times_ns = np.array([starts, ends], np.int64)
    if np.abs(times_ns).max() > 2**61:
        raise ValueError("its times are not nanoseconds")
    return Rows(
        times_ns[0],
        times_ns[1],
        numbering.labels.number((category, str(name or "")) for name in names),
        numbering.threads.number(zip(owners, threads, strict=True)),
        numbering.places.number((device, None, "") for device in devices),
        numbering.dims.number([b""] * len(rows)),
        np.where(call < 0, ABSENT, process << 32 | call & 0xFFFFFFFF),
        np.full(len(rows), ABSENT),
    )


def _range_name(text: object) -> str:
    """The names that people give their own ranges, as the PyTorch profiler has them."""
    name = _NVTX_DETAILS.sub("", str(text or ""))
    if step := _STEP.fullmatch(name):
        return f"ProfilerStep#{step[1] or 0}"
    return f"enumerate(DataPipe)#{name}" if _FETCH.fullmatch(name) else name
