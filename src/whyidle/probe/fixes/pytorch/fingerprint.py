"""Reads the state that an object's behaviour depends on, so that a change to it shows.

It follows attributes, containers, and the globals and closures of the job's own code.
"""

import ctypes
import dis
import functools
import itertools
import random
import sys
import weakref
from collections import deque
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Iterable, Iterator, List, NamedTuple, Set, Tuple

import torch

from ...core.lines import is_standard, with_inner_code

_PLAIN = {bool, int, float, complex, str, bytes, range, type(None)}
MOST_ATTRIBUTES = 256
ARRAY_VALUES_PER_ITEM = 64


class Depth(NamedTuple):
    objects: int
    items: int  # Of each container. They are spread evenly over a list or an array.


QUICK, THOROUGH = Depth(100, 8), Depth(2000, 4096)


def fingerprint(roots: Iterable[Any], depth: Depth) -> List[Any]:
    """Return plain values and types, nearest first, which compare equal while nothing changes."""
    facts: List[Any] = []
    seen: Set[int] = set()
    levels: List[Any] = [roots]
    reached = []  # Kept alive, so that no id is used twice.
    for parts in levels:
        for part in parts:
            if type(part) in _PLAIN:
                facts.append(part)
            elif id(part) not in seen and len(seen) < depth.objects:
                seen.add(id(part))
                reached.append(part)
                facts.append(type(part))
                levels.append(_parts_of(part, depth.items))
    return facts


def _parts_of(value: Any, most: int) -> Iterator[Any]:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, (list, tuple)):
        base: Any = list if issubclass(kind, list) else tuple  # A subclass may index otherwise.
        yield base.__len__(value)
        yield from base.__getitem__(value, _spread(base.__len__(value), most))
    elif issubclass(kind, dict):
        yield dict.__len__(value)
        yield from itertools.islice(dict.values(value), max(most, MOST_ATTRIBUTES // 4))
    elif kind in (set, frozenset, deque):
        yield len(value)
        yield from itertools.islice(value, most)
    elif issubclass(kind, torch.Tensor):
        yield from _of_tensor(value, ARRAY_VALUES_PER_ITEM * most)
    elif numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
        values = numpy.asarray(value).flat[_spread(value.size, ARRAY_VALUES_PER_ITEM * most)]
        yield from (value.size, hash(values.tobytes()), *_attributes_of(value).values())
    elif kind is FunctionType:
        yield id(value.__code__)
        yield from _names_used_by(value)
    elif kind is MethodType:
        yield from (value.__func__, value.__self__) if _is_own(value.__func__) else ()
    elif kind is weakref.ref:
        yield value()
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif issubclass(kind, type):
        yield from _of_class(value)
    elif not issubclass(kind, ModuleType):
        yield from _of_instance(value)


def _spread(length: int, most: int) -> slice:
    """An odd stride, so that it does not fall into step with an array's rows."""
    return slice(None, None, length // most | 1)


def _of_tensor(tensor: Any, most: int) -> Tuple[Any, ...]:
    """Values on a GPU are left out: reading them would make the host wait."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return (id(tensor),)
    if tensor.device.type != "cpu" or not tensor.data_ptr():
        return tensor.data_ptr(), tensor.requires_grad
    version = 0 if tensor.is_inference() else tensor._version
    if not tensor.is_contiguous():
        return tensor.data_ptr(), version
    size_bytes = tensor.numel() * tensor.element_size()
    memory = (ctypes.c_char * size_bytes).from_address(tensor.data_ptr())
    return size_bytes, version, hash(memory[_spread(size_bytes, 4 * most)])


def _of_instance(value: Any) -> Iterator[Any]:
    kind = type(value)
    attributes = _attributes_of(value)
    if kind.__module__.startswith("numpy.random"):
        state = value.get_state() if hasattr(value, "get_state") else None
        yield repr(state or getattr(getattr(value, "bit_generator", None), "state", None))
    elif kind is torch.Generator:
        yield hash(tuple(value.get_state().tolist()))
    elif kind is random.Random:
        yield hash(value.getstate())
    elif kind.__module__ == "itertools":
        yield repr(value)
    elif "_mgr" in attributes:  # pandas.
        yield from (block.values for block in attributes["_mgr"].blocks)
    else:
        # A library's helper, such as a tokenizer or a logger, keeps its caches in dictionaries.
        is_container = hasattr(kind, "__getitem__") or kind.__name__.endswith("Namespace")
        keeps_dicts = is_container or _is_own(kind)
        for each in itertools.islice(list(attributes.values()), MOST_ATTRIBUTES):
            if keeps_dicts or not issubclass(type(each), dict):
                yield each
        yield kind if _is_own(kind) else None if attributes else id(value)


def _attributes_of(value: Any) -> Any:
    """Without running any `__getattr__` of the job's."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _of_class(kind: Any) -> Iterator[Any]:
    for base in filter(_is_own, kind.__mro__):
        for name, member in list(vars(base).items()):
            is_wrapped = type(member) in (staticmethod, classmethod)
            member = member.__func__ if is_wrapped else member
            member = member.fget if type(member) is property else member
            if type(member) is FunctionType:
                yield from _names_used_by(member) if name != "__init__" else ()
            elif not name.startswith("__"):
                yield member


def _names_used_by(function: Any) -> Iterator[Any]:
    if not _is_own(function):
        return
    names, attributes = _global_names(function.__code__)
    for value in map(function.__globals__.get, names):
        if type(value) is not ModuleType:
            yield value
        elif _is_own(value):
            yield from map(vars(value).get, attributes)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue  # It is not assigned yet.


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> Tuple[List[str], List[str]]:
    """Return the globals that the code reads, and every name that may be a module's attribute."""
    parts = list(with_inner_code(code))
    steps = (step for each in parts for step in dis.get_instructions(each))
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    return sorted(set(names)), sorted({name for each in parts for name in each.co_names})


def _is_own(code: Any) -> bool:
    """Whether a function, class or module is the job's, and not an installed package's."""
    if type(code) is ModuleType:
        return _is_own_module(code.__name__)
    return _is_own_module(getattr(code, "__module__", None))


@functools.lru_cache(maxsize=None)
def _is_own_module(name: Any) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(file and "-packages" not in file and not is_standard(file))
