"""Fixes for time spent freeing memory."""

import gc
from typing import Optional

import torch

from ...fix import Fix
from ...thinning import Thinned


class _Rare(Fix):
    thinned: Optional[Thinned] = None

    def after_first_step(self) -> None:
        if self.thinned is not None:
            self.thinned.locate = self.loop.watch.here

    def obstacle(self) -> Optional[str]:
        if self.thinned is None or self.thinned.skipped_at is None:
            return "the job made no such call that could be skipped"
        self.stack = self.thinned.skipped_at
        return None


class Collections(_Rare):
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


class EmptyCache(_Rare):
    def install(self) -> None:
        self.thinned = Thinned(torch.cuda, "empty_cache")
        torch.cuda.memory.empty_cache = torch.cuda.empty_cache
