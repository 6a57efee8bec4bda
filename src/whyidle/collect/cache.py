"""The launcher's view of a job's cache of decoded pictures and sound."""

import threading
from pathlib import Path

from whyidle.probe.fixes.decoders import LINK_NAME
from whyidle.probe.fixes.shared_store import FILLING, OFF, SharedStore


class CacheWatch:
    def __init__(self, folder: Path) -> None:
        self.store: SharedStore | None = None
        self._link, self._stop = folder / LINK_NAME, threading.Event()

    def fill_for(self, most_s: float) -> None:
        """Make the cache, which the job's decoders find, or stop it once it has cost this long."""
        if self.store is None and (made := SharedStore.create(str(self._link))):
            made.set_state(FILLING)
            self._guard(made)
        elif self.store and self.store.tally.storing_ns > 1e9 * most_s:
            self.store.set_state(OFF)

    def attach(self) -> None:
        """Open the cache once the job has made it, and from then on free it if memory is short."""
        is_new = self.store is None and self._link.exists() and not self._stop.is_set()
        if is_new and (store := SharedStore.open(str(self._link))):
            self._guard(store)

    def _guard(self, store: SharedStore) -> None:
        self.store = store
        self._thread = threading.Thread(target=store.give_way, args=(self._stop,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self.store is not None:
            self._thread.join()
            self.store.close()
            self.store = None
