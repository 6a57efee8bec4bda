"""The launcher's view of a job's cache of decoded pictures and sound."""

import threading
from pathlib import Path

from whyidle.probe.fixes.decoders import LINK_NAME
from whyidle.probe.fixes.shared_store import FILLING, SharedStore


class CacheWatch:
    def __init__(self, folder: Path) -> None:
        self.store: SharedStore | None = None
        self._link, self._stop = folder / LINK_NAME, threading.Event()

    def begin_filling(self) -> None:
        """Make the cache for the job, whose decoders find it by themselves."""
        if self.store is None and (made := SharedStore.create(str(self._link))):
            made.set_state(FILLING)
            self._guard(made)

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
