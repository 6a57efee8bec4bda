"""All that building a batch can reach in Python, and whether any of it has changed.

That is the dataset's objects, and the globals that the job's own code in them names.
"""

import contextlib
import dis
import enum
import functools
import gc
import logging
import operator
import os
import pathlib
import pickle
import random
import sys
import types
import weakref
from typing import Any, Callable, Dict, Iterable, List, Optional, Set, Tuple

from ...core import patches
from ...core.lines import is_standard
from ...core.transparent import PROBE_FOLDER
from .memory import Buffers, Extent, InexactError

MOST_OBJECTS = 500000
MOST_REFERENCES = 20000000
# Comparing by value is ten times quicker than by identity, but takes 1.0 for 1.
LEAST_COMPARED_BY_VALUE, MANY_OBJECTS = 256, 10000
_ATOMS = (str, bytes, int, float, complex, type(None), range, enum.Enum, pathlib.PurePath)
_NOT_DATA = (logging.Logger, types.CodeType, types.FrameType, types.TracebackType)
_CONTAINERS = (list, dict, set, tuple, frozenset)
_ABSENT = object()

Reader = Callable[[], Any]
# For an object with state outside Python: what reads that, and where its values lie.
Inspected = Optional[Tuple[Reader, Extent]]


def inspect_plain(value: Any) -> Inspected:
    numpy: Any = sys.modules.get("numpy")
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, (0, 0)
    if numpy is None or not type(value).__module__.startswith("numpy.random"):
        return _inspect_array(value) if numpy and isinstance(value, numpy.ndarray) else None
    # A pickle holds the whole state of each kind of generator, and what it has spawned.
    return functools.partial(pickle.dumps, value), (0, 0)


def _inspect_array(array: Any) -> Inspected:
    start = array.__array_interface__["data"][0]
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    first = start + sum(each for each in reaches if each < 0)
    last = start + sum(each for each in reaches if each > 0) + array.itemsize
    return (lambda: (array.shape, array.dtype)), (first, last if array.size else first)


class Dependencies:
    def __init__(
        self,
        roots: Iterable[Any],
        inspect: Callable[[Any], Inspected],
        atoms: Tuple[type, ...],
        is_forked: bool = True,
    ) -> None:
        """`is_forked` says that another process shares this one's memory, or is about to."""
        self._was_written = False
        self.mutable: Set[int] = set()
        self._inspect = inspect
        self._seen: Dict[int, Any] = {}
        numpy = sys.modules.get("numpy")
        self._atoms: Any = (*_ATOMS, *atoms, *((numpy.generic, numpy.dtype) if numpy else ()))
        self._holders: List[Any] = []
        self._sized: List[Any] = []
        self._tables: List[Any] = []  # Large containers of atoms.
        self._scopes: List[Dict[str, Any]] = []
        self._names: List[str] = []
        self._readers: List[Reader] = []
        self._extents: List[Extent] = []
        self._references = 0
        waiting = [*roots, os.environ._data]  # type: ignore[attr-defined]
        while waiting:
            value = waiting.pop()
            if id(value) not in self._seen and not issubclass(type(value), self._atoms):
                self._seen[id(value)] = value
                waiting += self._follow(value)
                if len(self._seen) > MOST_OBJECTS or self._references > MOST_REFERENCES:
                    raise InexactError("the dataset has too many objects to watch for changes")
        self.buffers = Buffers(self._extents, is_forked)
        self._copies = [each.copy() for each in self._tables]
        self._parts, self._values = self._read_parts(), self._read_values()

    @property
    def size_bytes(self) -> int:
        """Roughly, of the pages that a process copies as it reads them all."""
        return 200 * len(self._seen) + 40 * self._references

    def have_changed(self) -> bool:
        parts = self._read_parts()
        if len(parts) != len(self._parts) or not all(map(operator.is_, parts, self._parts)):
            return True
        try:
            if self._read_values() != self._values or self._tables != self._copies:
                return True
        except (ValueError, RuntimeError):  # An array has taken the place of a number.
            return True
        return self._was_written or self.buffers.were_written()

    def follow_forks(self) -> None:
        """A later fork shares written pages again, which would hide the writes."""
        _following.add(self)

    def _read_parts(self) -> List[Any]:
        named = [scope.get(name, _ABSENT) for scope, name in zip(self._scopes, self._names)]
        return gc.get_referents(*self._holders) + named

    def _read_values(self) -> Tuple[List[int], List[Any]]:
        return list(map(len, self._sized)), [read() for read in self._readers]

    def _follow(self, value: Any) -> List[Any]:
        """Watches one object, and gives those that it refers to."""
        kind = type(value)
        if kind in _CONTAINERS:
            return self._follow_container(value)
        if issubclass(kind, _NOT_DATA):
            return []
        if issubclass(kind, weakref.ref):
            return [value()]
        if issubclass(kind, types.FunctionType):
            return self._follow_function(value)
        if issubclass(kind, (type, types.ModuleType)):
            return self._follow_namespace(value)
        if hasattr(kind, "fileno") or hasattr(kind, "commit") or hasattr(kind, "madvise"):
            raise InexactError("the dataset holds an open file or connection")
        if hasattr(kind, "__next__"):
            raise InexactError("the dataset holds an iterator, which each batch may move on")
        self.mutable.update([] if issubclass(kind, tuple) else [id(value)])
        inspected = self._inspect(value) or inspect_plain(value) or _inspect_buffer(value)
        if inspected is not None:
            self._readers.append(inspected[0])
            self._extents.append(inspected[1])
            holds_objects = getattr(getattr(value, "dtype", None), "hasobject", False)
            # An array's own map of a file is among its buffers already.
            self._seen[id(getattr(value, "_mmap", None))] = None
            found = [kind, getattr(value, "__dict__", None) or None]
            return found + (self._unless_atoms(value.ravel().tolist()) if holds_objects else [])
        with contextlib.suppress(AttributeError, TypeError):
            object.__getattribute__(value, "__dict__")  # It may be made only when asked for.
        self._holders.append(value)
        return gc.get_referents(value)

    def _follow_container(self, container: Any) -> List[Any]:
        items = [*container, *container.values()] if type(container) is dict else list(container)
        if items and all(isinstance(each, weakref.ref) for each in items):
            return []  # Bookkeeping, such as a data frame's of its views.
        others = self._unless_atoms(items)
        if type(container) not in (tuple, frozenset):
            self.mutable.add(id(container))
            is_bulk = len(items) >= LEAST_COMPARED_BY_VALUE or len(self._seen) > MANY_OBJECTS
            if is_bulk and not others:
                self._tables.append(container)
            else:
                self._holders.append(container)
                self._sized.append(container)
            # Equality ignores a dictionary's order, and the collector skips keys that are text.
            is_record = len(self._seen) > MANY_OBJECTS and len(items) < LEAST_COMPARED_BY_VALUE
            if type(container) is dict and not is_record:
                self._readers.append(functools.partial(list, container))
        return others

    def _unless_atoms(self, items: List[Any]) -> List[Any]:
        """Gives none if they are all atoms, or tuples of those."""
        self._references += len(items)
        kinds = {each for each in set(map(type, items)) if not issubclass(each, self._atoms)}
        if kinds == {tuple}:
            inner = [part for each in items if type(each) is tuple for part in each]
            return items if self._unless_atoms(inner) else []
        return items if kinds else []

    def _follow_function(self, function: Any) -> List[Any]:
        found = [*(function.__closure__ or ())]
        if _is_the_jobs(function.__code__.co_filename):
            found += [function.__defaults__, function.__kwdefaults__, function.__dict__]
            for operation, name in _outer_names(function.__code__):
                scope = sys.modules if operation == "IMPORT_NAME" else function.__globals__
                found.append(self._watch_name(scope, name))
        return found

    def _follow_namespace(self, owner: Any) -> List[Any]:
        is_class = isinstance(owner, type)
        module = sys.modules.get(owner.__module__) if is_class else owner
        facts = getattr(module, "__dict__", {})
        if facts.get("__name__") != "__main__" and not _is_the_jobs(facts.get("__file__") or "<"):
            return []
        scope = gc.get_referents(vars(owner))[0] if is_class else facts
        self._readers.append(functools.partial(_own_names, scope))
        names = _own_names(scope)
        return [
            *(owner.__bases__ if is_class else ()),
            *(self._watch_name(scope, n) for n in names),
        ]

    def _watch_name(self, scope: Dict[str, Any], name: str) -> Any:
        self._scopes.append(scope)
        self._names.append(name)
        return scope.get(name)


def _note_writes() -> None:
    for each in list(_following):
        each._was_written = each._was_written or each.buffers.were_written()


_following: "weakref.WeakSet[Dependencies]" = weakref.WeakSet()
patches.on_fork(_note_writes, _following.clear)


def _own_names(scope: Dict[str, Any]) -> List[str]:
    """Without those that Python adds by itself."""
    return [
        name
        for name, value in scope.items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, types.FunctionType)
    ]


def _inspect_buffer(value: Any) -> Inspected:
    try:
        with memoryview(value) as view:
            is_fixed = view.readonly
    except (TypeError, ValueError, BufferError):
        return None
    # It may move as it grows, and a view that was kept would forbid that.
    return bool if is_fixed else (lambda: hash(bytes(value))), (0, 0)


def _is_the_jobs(file: str) -> bool:
    if file.startswith("<"):
        return file in ("<string>", "<stdin>")
    return not (is_standard(file) or "-packages" in file or file.startswith(PROBE_FOLDER))


@functools.lru_cache(maxsize=4096)
def _outer_names(code: types.CodeType) -> List[Tuple[str, str]]:
    names = [
        (each.opname, each.argval)
        for each in dis.get_instructions(code)
        if each.opname.endswith("_GLOBAL") or each.opname in ("LOAD_NAME", "IMPORT_NAME")
    ]
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return names + [name for each in inner for name in _outer_names(each)]
