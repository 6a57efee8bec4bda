"""Reads one process's journal, as the probe writes it."""

import linecache
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from whyidle.model.columns import ABSENT, Ints
from whyidle.model.journal import decode_records
from whyidle.model.secrets import quoted_line
from whyidle.model.stacks import Frame, Origin, Stacks
from whyidle.probe.core import records

T = TypeVar("T")
Edit = Callable[[Iterable[bytes]], Iterable[bytes]]
LASTING = {records.Process, records.Frame, records.Stack, records.TrainingCall, records.FixState}
LASTING |= {records.Imported, records.Experience, records.Configuration}
OF_START_UP = {records.Sample, records.Note, records.Span} | LASTING - {records.TrainingCall}


class Journal:
    def __init__(self, path: Path, stacks: Stacks, edit: Edit = iter) -> None:
        self.path = path
        self.since_ns = 0  # When the latest diagnosis of a trial began.
        self._records: dict[type, list[Any]] = defaultdict(list)
        self.steps = self.all(records.Step)
        with path.open("rb") as lines:
            for record in decode_records(edit(lines)):
                self._records[type(record)].append(record)
                if isinstance(record, records.Drained) and self.steps:
                    self.steps[-1] = self.steps[-1]._replace(end_ns=record.at_ns)
                elif isinstance(record, records.NewDiagnosis):
                    self.since_ns = record.at_ns
                    for kind in self._records.keys() - LASTING:
                        self._records[kind].clear()
                elif isinstance(record, records.TrainingBegan):
                    for kind in self._records.keys() - OF_START_UP:
                        self._records[kind].clear()
        self.notes = [each.text for each in self.all(records.Note)]
        self.role = None
        if self.all(records.Process):
            self.who = self.all(records.Process)[-1]
            self.role = self.who.role
            plain = filter(None, map(_without_hook_path, self.all(records.Frame)))
            frames = {each.number: _frame(self.who, each) for each in plain}
            self._stacks = {
                each.number: stacks.add([frames[n] for n in each.frames if n in frames])
                for each in self.all(records.Stack)
            }

    def all(self, kind: type[T]) -> list[T]:
        return self._records[kind]

    def stack(self, number: int) -> int:
        """The recording's number for a stack that the probe numbered."""
        return self._stacks.get(number, ABSENT)

    def stacks(self, numbers: Ints) -> Ints:
        return np.array([self.stack(number) for number in numbers.tolist()], dtype=np.int64)

    def convert(self, fields: dict[str, Any], kind: type[T]) -> T:
        """Fields whose names end in `_at` hold stacks."""

        def renumbered(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [renumbered(name, each) for each in value]
            if isinstance(value, dict):
                return {key: renumbered(key, each) for key, each in value.items()}
            return self.stack(value) if name.endswith("_at") else value

        return msgspec.convert(renumbered("", fields), kind)


def _without_hook_path(frame: records.Frame) -> records.Frame | None:
    """A module's call takes another path while a hook is on, and must still give the same stack."""
    if not frame.file.endswith("/torch/nn/modules/module.py"):
        return frame
    if frame.function == "_call_impl":
        return frame._replace(line=0)
    return None if frame.function == "inner" else frame


def _frame(who: records.Process, frame: records.Frame) -> Frame:
    _, file, line, function = frame
    path, origin = file, _origin(who, file)
    if not file.startswith("<"):
        path = os.path.normpath(os.path.join(who.folder, file))
    code = linecache.getline(path, line) if origin != "standard" else ""
    if "run_cell_magic(" in code:
        origin = "standard"  # IPython's own wrapping of a cell.
    return Frame(path, line, function, origin, quoted_line(code))


def _origin(who: records.Process, file: str) -> Origin:
    if file.startswith("<"):
        # multiprocessing starts what it spawns with a `-c` program of its own.
        typed = file in ("<string>", "<stdin>") and not (
            who.role == "worker" or (who.script or "").endswith(".py")
        )
        return "user" if typed or file.startswith("<ipython-input-") else "standard"
    if file.startswith(tuple(who.framework_folders)):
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
