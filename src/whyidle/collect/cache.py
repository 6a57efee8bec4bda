"""The launcher's view of a job's cache of decoded pictures and sound."""

import threading
from pathlib import Path

from whyidle.probe.fixes.decoders import LINK_NAME
from whyidle.probe.fixes.shared_store import SharedStore


class CacheWatch:
    def __init__(self, folder: Path) -> None:
        self.store: SharedStore | None = None
        self._link, self._stop = folder / LINK_NAME, threading.Event()

    def attach(self) -> None:
        """Open the cache once the job has made it, and from then on free it if memory is short."""
        if self.store is None and self._link.exists() and not self._stop.is_set():
            self.store = SharedStore.open(str(self._link))
            if self.store is not None:
                self._thread = threading.Thread(
                    target=self.store.give_way, args=(self._stop,), daemon=True
                )
                self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self.store is not None:
            self._thread.join()
            self.store.close()
            self.store = None
