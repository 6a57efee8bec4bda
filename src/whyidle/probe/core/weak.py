"""Notes on the job's objects, which keep none of them alive."""

import functools
import weakref
from typing import Any, Dict, Tuple


class WeakMap:
    """WeakKeyDictionary forgets keys in Python, where what a signal handler raises is lost."""

    def __init__(self) -> None:
        self._entries: Dict[int, Tuple[Any, Any]] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        forget = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = (weakref.ref(key, forget), value)

    def get(self, key: Any) -> Any:
        entry = self._entries.get(id(key))
        return entry and entry[1]

    def key_with_id(self, number: int) -> Any:
        entry = self._entries.get(number)
        return entry and entry[0]()
