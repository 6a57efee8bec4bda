"""nvidia-smi --query-gpu=... --format=csv, with its header.

A log of days has a million rows, so it is read a block at a time and kept as columns.
"""

import csv
import functools
import re
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import compress

import numpy as np

from whyidle.model.columns import ABSENT, Floats, Ints
from whyidle.model.sensors import GpuSensors
from whyidle.readers.smi.readings import Readings, clock_events, whole

Cells = dict[str, Sequence[str]]  # By the column's name.

LONGEST_LINE = 50_000
# nvidia-smi prints the rows of one reading within this time of each other; the second is for -lms.
SAME_READING_S = (0.08, 0.008)
MOST_GPUS = 16
NO_INDEX = (
    "The CSV does not say which GPU each row is, so it was read as one GPU over time. With "
    "several, add index to --query-gpu."
)

_HEADER = re.compile(r"utilization\.gpu|memory\.used|power\.draw", re.IGNORECASE)
_FIELD = re.compile(r"([A-Za-z][\w.]*)( ?\[[^\]]*\])?")
_IDENTIFIERS = ("uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id")
_READINGS = {
    "utilization_percent": ("utilization.gpu",),
    "memory_mib": ("memory.used",),
    "power_w": ("power.draw", "power.draw.average", "power.draw.instant"),
    "clock_mhz": ("clocks.current.sm", "clocks.sm", "clocks.current.graphics"),
    "temperature_c": ("temperature.gpu",),
}


@dataclass
class _Block:
    """Consecutive rows under one header."""

    readings: dict[str, Ints]
    identities: list[Hashable | None]
    identity: Ints  # Of each row, as an index into those.
    last_rows: list[dict[str, str]]  # Of each identity, and of the last few without one.
    seconds: Floats | None  # Kept only where rows have no identity.


@dataclass
class Log:
    blocks: list[_Block] = field(default_factory=list)
    skipped: int = 0
    _header: str = ""
    _names: list[str] = field(default_factory=list)
    _delimiter: str = ","

    @property
    def has_header(self) -> bool:
        return bool(self._header)

    def continue_from(self, earlier: "Log") -> None:
        self._read_header(earlier._header)

    def take(self, lines: list[str]) -> list[str]:
        """Keeps the lines that are rows of a CSV, and gives back the others."""
        others: list[str] = []
        rows: list[str] = []
        for line in lines:
            bare = line[:LONGEST_LINE].lstrip("> ").rstrip("\r\n").strip("` ").replace("\0", "")
            if bare == self._header and bare:
                continue  # A loop around nvidia-smi prints it for every reading.
            if not bare[:1].isdigit() and _HEADER.search(bare):
                others += [*self._add(rows), line]
                rows = []
                self._read_header(bare)
            elif self._names and bare.count(self._delimiter) >= len(self._names) - 1:
                rows.append(bare)
            else:
                others += self._refuse([line])
        return others + self._add(rows)

    def _read_header(self, line: str) -> None:
        delimiter = max(",;\t", key=line.count)  # A spreadsheet saves with its own.
        fields = [_FIELD.fullmatch(cell.strip()) for cell in _cells(line, delimiter)]
        if all(fields):
            self._names = [each[1].lower() for each in fields if each]
            self._header, self._delimiter = line, delimiter

    def _refuse(self, lines: list[str]) -> list[str]:
        if self._names:
            cut = (line for line in lines if self._delimiter in line)
            self.skipped += sum(bool(re.match(r'[>` "]*(\d|GPU-)', line)) for line in cut)
        return lines

    def _add(self, lines: list[str]) -> list[str]:
        """Gives back those that do not fit the header."""
        if not lines:
            return []
        width = len(self._names)
        # Each line has enough cells, so if the sum is right, one split does for them all.
        text = self._delimiter.join(lines)
        flat = text.split(self._delimiter)
        last_cells = map(str.strip, flat[width - 1 :: width])
        if '"' in text or len(flat) != width * len(lines) or not all(last_cells):
            rows = (_cells(line, self._delimiter) for line in lines)
            flat = [cell for row in rows for cell in (row if len(row) == width else [""] * width)]
        cells: Cells = {name: flat[place::width] for place, name in enumerate(self._names)}
        figures = [column for name, column in cells.items() if _HEADER.match(name)]
        fits = np.all(
            [_converted(_is_figure, each) for each in figures or [cells[self._names[0]]]], 0
        )
        if not fits.all():
            cells = {name: list(compress(column, fits)) for name, column in cells.items()}
        if fits.any():
            self.blocks.append(_block(cells, int(fits.sum())))
        return self._refuse([f"{line}\n" for line in compress(lines, (~fits).tolist())])


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    while len(cells) > 1 and not cells[-1].strip():
        cells.pop()
    return cells


@functools.lru_cache(2**15)
def _is_figure(cell: str) -> bool:
    return whole(cell) is not None or cell.strip().startswith(("[", "N/A"))


@functools.lru_cache(2**15)
def _number(cell: str) -> int:
    value = whole(cell)
    return ABSENT if value is None or value >= 2**31 else value


def _converted(convert: Callable[..., int], column: Sequence[Hashable]) -> Ints:
    """A column has few distinct cells."""
    known = {cell: convert(cell) for cell in set(column)}
    return np.fromiter(map(known.__getitem__, column), np.int32, len(column))


def _rows_of(cells: Cells, names: list[str], count: int) -> list[tuple[str, ...]]:
    return list(zip(*map(cells.__getitem__, names), strict=True)) or [()] * count


def _block(cells: Cells, count: int) -> _Block:
    readings: dict[str, Ints] = {}
    for reading, names in _READINGS.items():
        for name in filter(cells.__contains__, names):
            values, better = _converted(_number, cells[name]), readings.get(reading)
            readings[reading] = values if better is None else np.where(better < 0, values, better)
    if reasons := [name for name in cells if "_reasons." in name]:
        states = _rows_of(cells, reasons, count)
        readings["clock_events"] = _converted(lambda row: _events(reasons, row), states)
    naming = [name for name in ("index", *_IDENTIFIERS) if name in cells]
    keys = _rows_of(cells, naming, count)
    last = {key: row for row, key in enumerate(keys)}
    numbers = {key: number for number, key in enumerate(last)}
    identities = [_identity(dict(zip(naming, key, strict=True))) for key in last]
    kept = range(count)[-MOST_GPUS:] if None in identities else ()
    timed = None in identities and "timestamp" in cells
    return _Block(
        readings,
        identities,
        _converted(numbers.__getitem__, keys),
        [{n: c[row].strip() for n, c in cells.items()} for row in (*last.values(), *kept)],
        np.fromiter(map(_seconds, cells["timestamp"]), float, count) if timed else None,
    )


def _events(names: list[str], row: tuple[str, ...]) -> int:
    states = dict(zip(names, map(str.strip, row), strict=True))
    for name, state in states.items():
        if name.endswith(".active") and re.fullmatch("0x0*[0-9A-Fa-f]{1,7}", state):
            return int(state, 16)
    events = clock_events(states)
    return ABSENT if events is None else events


def _identity(row: dict[str, str]) -> Hashable | None:
    if (index := whole(row.pop("index", None))) is not None:
        return index
    return next((name for name in map(str.strip, row.values()) if name[:1] != "["), None)


def _seconds(stamp: str) -> float:
    stamp = stamp.strip()
    try:
        return (datetime.fromisoformat(stamp.replace("/", "-")) - datetime.min).total_seconds()
    except (ValueError, TypeError):
        # As a spreadsheet has rewritten it: only equal stamps are known to be close.
        return zlib.crc32(stamp.encode()) if stamp else np.nan


def read(logs: list[Log], readings: Readings) -> None:
    blocks = [block for log in logs for block in log.blocks]
    if skipped := sum(log.skipped for log in logs):
        readings.notes.append(f"Rows that do not fit the CSV's header were left out: {skipped:,}.")
    for block, positions in zip(blocks, _positions(blocks, readings), strict=True):
        for number, identity in enumerate(block.identities):
            own = block.identity == number
            for key in np.unique(positions[own]).tolist() if identity is None else [identity]:
                rows = own & (positions == key) if identity is None else own
                gpu = readings.gpu(key)
                back = int(np.argmax(rows[::-1])) if identity is None else MOST_GPUS
                _describe(gpu, block.last_rows[-1 - back if back < MOST_GPUS else number])
                columns = {name: column[rows] for name, column in block.readings.items()}
                readings.add_many(gpu, int(rows.sum()), columns)
        block.readings.clear()


def _positions(blocks: list[_Block], readings: Readings) -> list[Ints]:
    """Each row's place within its reading, if the timestamps show where readings begin."""
    sizes = [len(block.identity) for block in blocks]
    if any(None in block.identities for block in blocks) and sum(sizes) > 1:
        stamps = [block.seconds for block in blocks if block.seconds is not None]
        for limit_s in SAME_READING_S if len(stamps) == len(blocks) else ():
            begins = np.append(True, ~(np.abs(np.diff(np.concatenate(stamps))) < limit_s))
            rows = np.arange(len(begins), dtype=np.int32)
            positions = rows - np.maximum.accumulate(rows * begins)
            if positions.max() < MOST_GPUS:
                return np.split(positions, np.cumsum(sizes)[:-1])
        readings.notes.append(NO_INDEX)
    return [np.broadcast_to(0, size) for size in sizes]


def _describe(gpu: GpuSensors, row: dict[str, str]) -> None:
    def first(*names: str) -> int | None:
        return next((value for n in names if (value := whole(row.get(n))) is not None), None)

    gpu.name, gpu.uuid = row.get("name") or row.get("gpu_name"), row.get("uuid")
    gpu.memory_total_mib = first("memory.total")
    gpu.power_limit_w = first("enforced.power.limit", "power.limit")
    gpu.max_clock_mhz = first("clocks.max.sm", "clocks.max.graphics")
    gpu.mig = row.get("mig.mode.current") == "Enabled"
