"""nvidia-smi --query-gpu=... --format=csv, with its header."""

import contextlib
import csv
import itertools
import re
from collections.abc import Hashable, Iterator
from datetime import datetime

from whyidle.readers.smi.readings import Readings, clock_events, whole

Row = dict[str, str]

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


def read(text: str, readings: Readings) -> None:
    rows = list(_rows(text, readings))
    keys = [_identity(row) for row in rows]
    positions = _positions(rows) if None in keys else None
    if None in keys and positions is None and len(rows) > 1:
        readings.notes.append(NO_INDEX)
    for number, (row, key) in enumerate(zip(rows, keys, strict=True)):
        _add(row, key if key is not None else positions[number] if positions else 0, readings)


def _positions(rows: list[Row]) -> list[int] | None:
    """Each row's place within its reading, if the timestamps show where readings begin."""
    if "timestamp" not in rows[0]:
        return None
    gaps_s = [_seconds_between(*pair) for pair in itertools.pairwise(rows)]
    for limit_s in SAME_READING_S:
        positions = [0]
        for gap_s in gaps_s:
            positions.append(positions[-1] + 1 if gap_s is not None and gap_s < limit_s else 0)
        if max(positions) < MOST_GPUS:
            return positions
    return None


def _rows(text: str, readings: Readings) -> Iterator[Row]:
    names: list[str] = []
    delimiter, skipped = ",", 0
    for line in text.splitlines():
        line = line[:LONGEST_LINE].lstrip("> ").strip("` ").replace("\0", "")
        if _HEADER.search(line):
            candidate = max(",;\t", key=line.count)  # A spreadsheet saves with its own.
            fields = [_FIELD.fullmatch(cell) for cell in _cells(line, candidate)]
            if all(fields):
                names, delimiter = [field[1].lower() for field in fields if field], candidate
        elif names and line:
            cells = _cells(line, delimiter)
            row = dict(zip(names, cells, strict=False))
            figures = [value for name, value in row.items() if _HEADER.match(name)]
            is_data = all(whole(each) is not None or re.match(r"\[|N/A", each) for each in figures)
            if len(cells) == len(names) and is_data:
                yield row
            elif len(cells) > 1 and re.match(r"\d|GPU-", cells[0]):
                skipped += 1
    if skipped:
        readings.notes.append(f"Rows that do not fit the CSV's header were left out: {skipped:,}.")


def _cells(line: str, delimiter: str) -> list[str]:
    cells = [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells


def _identity(row: Row) -> Hashable | None:
    if (index := whole(row.get("index"))) is not None:
        return index
    return next((row[name] for name in _IDENTIFIERS if row.get(name, "[")[:1] != "["), None)


def _seconds_between(earlier: Row, later: Row) -> float | None:
    stamps = [row.get("timestamp", "") for row in (earlier, later)]
    if stamps[0] and stamps[0] == stamps[1]:
        return 0
    with contextlib.suppress(ValueError):
        first, second = (datetime.fromisoformat(stamp.replace("/", "-")) for stamp in stamps)
        return abs((second - first).total_seconds())
    return None


def _add(row: Row, key: Hashable, readings: Readings) -> None:
    def first(*names: str) -> int | None:
        return next((value for n in names if (value := whole(row.get(n))) is not None), None)

    gpu = readings.gpu(key)
    gpu.name, gpu.uuid = row.get("name") or row.get("gpu_name"), row.get("uuid")
    gpu.memory_total_mib = first("memory.total")
    gpu.power_limit_w = first("enforced.power.limit", "power.limit")
    gpu.max_clock_mhz = first("clocks.max.sm", "clocks.max.graphics")
    gpu.mig = row.get("mig.mode.current") == "Enabled"
    reasons = {name: value for name, value in row.items() if "_reasons." in name}
    masks = [
        v
        for name, v in reasons.items()
        if name.endswith(".active") and re.fullmatch("0x0*[0-9A-Fa-f]{1,8}", v)
    ]
    readings.add(
        gpu,
        utilization_percent=first("utilization.gpu"),
        memory_mib=first("memory.used"),
        power_w=first("power.draw", "power.draw.average", "power.draw.instant"),
        clock_mhz=first("clocks.current.sm", "clocks.sm", "clocks.current.graphics"),
        temperature_c=first("temperature.gpu"),
        clock_events=int(masks[0], 16) if masks else clock_events(reasons),
    )
