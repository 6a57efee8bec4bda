"""Fixes for time spent freeing memory, whatever the framework."""

import gc
from typing import Optional

from .fix import Fix
from .thinning import Thinned


class RareCalls(Fix):
    thinned: Optional[Thinned] = None

    def after_first_step(self) -> None:
        if self.thinned is not None:
            self.thinned.locate = self.loop.watch.here

    def obstacle(self) -> Optional[str]:
        if self.thinned is None or self.thinned.skipped_at is None:
            return "the job made no such call that could be skipped"
        self.stack = self.thinned.skipped_at
        return None


class Collections(RareCalls):
    def install(self) -> None:
        self.thinned = self.plan.collections

    def after_first_step(self) -> None:
        super().after_first_step()
        if self.value == "freeze":
            gc.freeze()

    def obstacle(self) -> Optional[str]:
        if self.value == "freeze":
            return None if gc.get_freeze_count() else "the job unfreezes its objects"
        return super().obstacle()
