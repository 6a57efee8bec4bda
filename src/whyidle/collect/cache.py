"""The launcher's view of a job's cache of decoded pictures and sound."""

from pathlib import Path

from whyidle.probe.fixes.decoders import LINK_NAME
from whyidle.probe.fixes.shared_store import SharedStore


class CacheWatch:
    def __init__(self, folder: Path) -> None:
        self.store: SharedStore | None = None
        self._link = folder / LINK_NAME

    def look(self) -> None:
        """Have it give way if memory is short, which may happen while nothing is being decoded."""
        if self.store is None and self._link.exists():
            self.store = SharedStore.open(str(self._link))
        if self.store is not None:
            self.store.has_room()

    def close(self) -> None:
        if self.store is not None:
            self.store.close()
            self.store = None
