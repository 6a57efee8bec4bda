"""The numbers in a job's own source and flags that a larger batch must change together."""

from typing import Annotated, Literal

import msgspec

CountedIn = Literal["epochs", "updates", "time"]
Flag = Annotated[str, msgspec.Meta(pattern=r"\A-[-\w.]+\Z")]


class Span(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where a number stands in a line, or where one would go as a new argument."""

    file: str
    line: int
    start: int  # In bytes of UTF-8.
    end: int
    keyword: Annotated[str, msgspec.Meta(pattern=r"\A\w*\Z")] = ""  # Of a new argument.


class Term(msgspec.Struct, frozen=True):
    """A number that the user can set, in the source or by a flag."""

    value: int | float
    span: Span | None = None  # Absent if the command line overrides it.
    flag: str | None = None
    offset: int = 0  # What makes it a count, as 1 does for the 99 in `step % 100 == 99`.


class RunLength(msgspec.Struct):
    counted_in: CountedIn | None = None
    steps: int | None = None


class JobTerms(msgspec.Struct):
    """Each list is empty where nothing was found."""

    length: RunLength = msgspec.field(default_factory=RunLength)
    can_shorten: bool = True  # Whether a length in updates is among the counts.
    batch_size: list[Term] = []
    accumulation: list[Term] = []
    rates: list[Term] = []
    rates_follow_batch: bool = False  # The job multiplies them by its batch size itself.
    update_counts: list[Term] = []
    batch_counts: list[Term] = []  # Under accumulation, an update takes several batches.
    own_batch_size: int | None = None
    passes: int = 1  # Batches in an update.


class NumberEdit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A new number for the source. It holds no code, so a stranger's file can run none."""

    at: Span
    line_checksum: int  # Finds the line again, once it has moved.
    value: int | float


class OwnTerms(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Some fixes, as the user would make them by hand."""

    fixes: list[str] = []  # The labels of those that it stands for.
    flags: dict[Flag, int | float] = {}  # To add to the command.
    edits: list[NumberEdit] = []
