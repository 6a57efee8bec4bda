"""Tables as equally long NumPy columns, so that no Python object exists per event."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

ABSENT = -1

T = TypeVar("T", bound="Table")


class Table(msgspec.Struct):
    def __post_init__(self) -> None:
        if len({column.shape for column in msgspec.structs.astuple(self)}) > 1:
            raise ValueError(f"the columns of {type(self).__name__} differ in length")

    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    def take(self: T, rows: Mask | Ints) -> T:
        if rows.dtype == bool and rows.all():
            return copy.copy(self)  # A long log need not be held twice.
        return type(self)(*(column[rows] for column in msgspec.structs.astuple(self)))

    @classmethod
    def from_rows(cls: type[T], rows: Sequence[Sequence[Any]]) -> T:
        grid = np.array(rows, dtype=np.int64).reshape(len(rows), len(cls.__struct_fields__))
        return cls(*np.ascontiguousarray(grid.T))
