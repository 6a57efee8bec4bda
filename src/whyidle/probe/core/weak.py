"""Notes on the job's objects, which keep none of them alive."""

import functools
import weakref
from typing import Any, Dict, Tuple


class WeakMap:
    """A map with weak keys that runs no Python as one dies, where Ctrl-C would be lost."""

    def __init__(self) -> None:
        self._entries: Dict[int, Tuple[Any, Any]] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        forget = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = (weakref.ref(key, forget), value)

    def get(self, key: Any) -> Any:
        entry = self._entries.get(id(key))
        return entry and entry[1]
