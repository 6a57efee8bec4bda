"""Reads one process's journal, as the probe writes it."""

import json
import linecache
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from whyidle.model.columns import ABSENT, Ints
from whyidle.model.stacks import Frame, Origin, Stacks

LONGEST_CODE = 200


class Introduction(msgspec.Struct):
    role: str
    pid: int
    parent_pid: int
    rank: int | None
    script: str | None
    folder: str
    standard_library: str
    framework_folders: tuple[str, ...]
    world_size: int | None = None
    job_key: str | None = None
    python: str | None = None


class Journal:
    def __init__(self, path: Path, stacks: Stacks) -> None:
        self.path = path
        self.records: dict[str, list[list[Any]]] = defaultdict(list)
        with path.open("rb") as lines:
            for line in lines:
                try:
                    # Only the standard library decodes the escapes of a path that is not UTF-8.
                    kind, *fields = (json.loads if b"\\u" in line else msgspec.json.decode)(line)
                except (ValueError, msgspec.DecodeError):
                    continue  # Cut short by a kill or a full disk, or still being written.
                self.records[kind].append(fields)
                if kind == "drained" and self.records["step"]:
                    self.records["step"][-1][1] = fields[0]  # It ended when the device finished it.
        introductions = self.records["process"]
        self.who = msgspec.convert(introductions[-1][0], Introduction) if introductions else None
        self._stack_numbers = self._add_stacks(self.who, stacks) if self.who else {}

    def stack(self, number: int) -> int:
        """The recording's number for a stack that the probe numbered."""
        return self._stack_numbers.get(number, ABSENT)

    def stacks(self, numbers: Ints) -> Ints:
        return np.array([self.stack(number) for number in numbers.tolist()], dtype=np.int64)

    def _add_stacks(self, who: Introduction, stacks: Stacks) -> dict[int, int]:
        frames = {number: _frame(who, *place) for number, *place in self.records["frame"]}
        return {
            number: stacks.add([frames[member] for member in members if member in frames])
            for number, members in self.records["stack"]
        }


def _frame(who: Introduction, file: str, line: int, function: str) -> Frame:
    if file.startswith("<"):
        # multiprocessing starts a spawned worker with a `-c` program of its own.
        if file.startswith("<ipython-input-"):
            return Frame(
                file, line, function, "user", linecache.getline(file, line).strip()[:LONGEST_CODE]
            )
        typed = file in ("<string>", "<stdin>") and who.role != "worker"
        return Frame(file, line, function, "user" if typed else "standard")
    path = os.path.normpath(os.path.join(who.folder, file))
    origin = _origin(who, file)
    code = linecache.getline(path, line).strip()[:LONGEST_CODE] if origin != "standard" else ""
    if "run_cell_magic(" in code:
        origin = "standard"  # IPython's own wrapping of a cell.
    return Frame(path, line, function, origin, code or None)


def _origin(who: Introduction, file: str) -> Origin:
    if file.startswith(who.framework_folders):
        return "framework"
    if file.endswith("/whyidle/notebook.py"):
        return "standard"
    if file == who.script:
        is_entry_point = Path(file).parent.name == "bin" and not file.endswith(".py")
        return "standard" if is_entry_point else "user"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    # Code that torch.compile generated lives in its cache.
    is_standard = file.startswith(who.standard_library) or "torchinductor_" in file
    is_standard |= "__autograph_generated_file" in file
    return "standard" if is_standard else "user"
