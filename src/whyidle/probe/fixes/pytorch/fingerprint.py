"""Reads the state that an object's behaviour depends on, so that a change to it shows.

It follows attributes, containers, and the globals and closures of the job's own code. Of the
job's other objects, such as its arguments or its trainer, it reads only what that code names.
"""

import contextlib
import ctypes
import dis
import functools
import itertools
import random
import sys
import weakref
from collections import deque
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Dict, FrozenSet, Iterator, List, NamedTuple, Sequence, Set, Tuple

import torch

from ...core.lines import with_inner_code
from ...core.process import is_installed, is_standard

_PLAIN = {bool, int, float, complex, str, bytes, range, type(None)}
MOST_ATTRIBUTES, LEAST_DICT_VALUES, ARRAY_VALUES_PER_ITEM = 256, 64, 64
# A larger array may be a mapped file, where each value that is read costs a read of the disk.
LARGEST_ARRAY_BYTES, VALUES_OF_LARGER_ARRAY = 64 * 2**20, 32


class Depth(NamedTuple):
    objects: int
    items: int  # Of each container. They are spread evenly over a list or an array.


QUICK, THOROUGH = Depth(100, 8), Depth(2000, 4096)


def fingerprint(roots: Sequence[Any], depth: Depth) -> List[Any]:
    """Return plain values and types, nearest first, which compare equal while nothing changes."""
    facts: List[Any] = []
    reached: Dict[int, Any] = {}  # Kept alive, so that no id is used twice.
    reader = _Reader(roots, depth.items)
    levels: List[Any] = [roots]
    for parts in levels:
        for part in parts:
            if type(part) in _PLAIN:
                facts.append(part)
            elif id(part) not in reached and len(reached) < depth.objects:
                reached[id(part)] = part
                facts.append(type(part))
                levels.append(reader.parts_of(part))
    return facts


class _Reader:
    def __init__(self, roots: Sequence[Any], most_items: int) -> None:
        self._roots = set(map(id, roots))
        self._most = most_items
        self._names: Set[str] = set()  # That the job's code uses, as far as it has been reached.

    def parts_of(self, value: Any) -> Iterator[Any]:
        kind, most, numpy = type(value), self._most, sys.modules.get("numpy")
        if issubclass(kind, (list, tuple)):
            base: Any = list if issubclass(kind, list) else tuple  # A subclass may index otherwise.
            yield base.__len__(value)
            yield from base.__getitem__(value, _spread(base.__len__(value), most))
        elif issubclass(kind, dict):
            yield dict.__len__(value)
            yield from list(itertools.islice(dict.values(value), max(most, LEAST_DICT_VALUES)))
        elif kind in (set, frozenset, deque):
            yield from [len(value), *itertools.islice(value, most)]
        elif issubclass(kind, torch.Tensor):
            yield from self._of_tensor(value)
        elif numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
            chosen = _spread(value.size, self._array_values(value.nbytes))
            yield from (value.size, hash(numpy.asarray(value).flat[chosen].tobytes()))
            yield getattr(value, "_mask", None)
        elif kind is FunctionType:
            yield from (id(value.__code__), *self._used_by(value))
        elif kind is MethodType:
            yield from self._of_method(value)
        elif kind is weakref.ref:
            yield value()
        elif kind is functools.partial:
            yield from (value.func, value.args, value.keywords)
        elif issubclass(kind, type):
            yield from self._of_class(value)
        elif not issubclass(kind, (ModuleType, torch.utils.data.DataLoader)):
            yield from generator_state(value) or self._of_instance(value)

    def _array_values(self, size_bytes: int) -> int:
        is_large = size_bytes > LARGEST_ARRAY_BYTES
        return VALUES_OF_LARGER_ARRAY if is_large else ARRAY_VALUES_PER_ITEM * self._most

    def _of_tensor(self, tensor: Any) -> Tuple[Any, ...]:
        """Return what shows a change to a tensor, without making the host wait for a GPU."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return (id(tensor),)
        if tensor.device.type != "cpu" or not tensor.data_ptr():
            return tensor.data_ptr(), tensor.requires_grad
        version = 0 if tensor.is_inference() else tensor._version
        if not tensor.is_contiguous():
            return tensor.data_ptr(), version
        size_bytes = tensor.numel() * tensor.element_size()
        memory = (ctypes.c_char * size_bytes).from_address(tensor.data_ptr())
        chosen = _spread(size_bytes, tensor.element_size() * self._array_values(size_bytes))
        return size_bytes, version, hash(memory[chosen])

    def _of_instance(self, value: Any) -> List[Any]:
        kind, attributes = type(value), _attributes_of(value)
        if "_mgr" in attributes:  # pandas.
            return [block.values for block in attributes["_mgr"].blocks]
        of_class = self._of_class(kind)
        is_all_own = all(map(is_own, kind.__mro__[:-1])) or kind.__name__.endswith("Namespace")
        if is_all_own and id(value) not in self._roots:
            parts = [each for name, each in attributes.items() if name in self._names]
        elif is_own(kind) or hasattr(kind, "__getitem__"):
            parts = [each for name, each in attributes.items() if name != "_cache"]
        else:  # A library's helper, such as a tokenizer or a logger, has caches in dictionaries.
            parts = [each for each in attributes.values() if not issubclass(type(each), dict)]
        return [*parts[:MOST_ATTRIBUTES], *of_class, None if attributes else id(value)]

    def _of_class(self, kind: Any) -> List[Any]:
        parts: List[Any] = []
        for name, member in _own_members(kind):
            if type(member) is FunctionType:
                parts += self._used_by(member) if name != "__init__" else ()
            elif not name.startswith(("__", "_abc")):
                parts.append(member)
        return parts

    def _of_method(self, method: Any) -> List[Any]:
        """Return what a method uses of its owner, which may be a whole trainer."""
        owner, functions, parts = method.__self__, [method.__func__], []
        members = {**dict(_own_members(type(owner))[::-1]), **_attributes_of(owner)}
        for function in filter(is_own, functions):
            parts += self._used_by(function)
            for member in map(members.get, sorted(_names_in(function.__code__)[1])):
                if type(member) is not FunctionType:
                    parts.append(member)
                elif member not in functions:
                    functions.append(member)
        return parts

    def _used_by(self, function: Any) -> List[Any]:
        """Return the values of the globals and the closure that a function of the job's reads."""
        if not is_own(function):
            return []
        parts, (of_globals, names) = [], _names_in(function.__code__)
        self._names |= names
        for value in map(function.__globals__.get, of_globals):
            if type(value) is not ModuleType:
                parts.append(value)
            elif _is_own_module(value.__name__):
                parts += map(vars(value).get, sorted(names))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                parts.append(cell.cell_contents)
        return parts


def _spread(length: int, most: int) -> slice:
    """Return a slice of about `most` items. Its odd stride keeps out of step with any rows."""
    return slice(None, None, length // most | 1)


def generator_state(value: Any) -> List[Any]:
    """Return the state of a random generator or an iterator, and nothing for any other value."""
    kind = type(value)
    if str(kind.__module__).startswith("numpy.random"):
        state = value.get_state() if hasattr(value, "get_state") else None
        return [repr(state or getattr(getattr(value, "bit_generator", None), "state", None))]
    if kind is torch.Generator:
        return [hash(tuple(value.get_state().tolist()))]
    if issubclass(kind, random.Random) and kind is not random.SystemRandom:
        return [hash(value.getstate())]
    return [repr(value)] if kind.__module__ == "itertools" else []


def _attributes_of(value: Any) -> Dict[str, Any]:
    """Return an object's attributes, without running any `__getattr__` of the job's."""
    attributes: Dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for name, member in _own_members(type(value)):
        if type(member) is MemberDescriptorType:  # A slot.
            with contextlib.suppress(AttributeError):
                attributes[name] = member.__get__(value)
    return attributes


def _own_members(kind: Any) -> List[Tuple[str, Any]]:
    """Return what the job's own classes define, with each kind of method as a plain function."""
    members = []
    for base in filter(is_own, kind.__mro__):
        for name, member in list(vars(base).items()):
            member = member.__func__ if type(member) in (staticmethod, classmethod) else member
            members.append((name, member.fget if type(member) is property else member))
    return members


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> Tuple[List[str], FrozenSet[str]]:
    """Return the globals that the code reads, and every name that may be an attribute's."""
    parts = list(with_inner_code(code))
    steps = (step for each in parts for step in dis.get_instructions(each))
    names = (name for each in parts for name in (*each.co_names, *each.co_consts))
    return (
        sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"}),
        frozenset(name for name in names if type(name) is str),
    )


def is_own(code: Any) -> bool:
    """Whether a function or a class is the job's, and not an installed package's."""
    return _is_own_module(str(getattr(code, "__module__", None)))


@functools.lru_cache(maxsize=None)
def _is_own_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(file and not (is_installed(file) or is_standard(file)))
