"""What the launcher asks of this job beyond watching it: fixes, and the terms of a trial."""

import json
import os
import random
from typing import Any, Dict, Optional

from .imports import after_import
from .thinning import Thinned

SEED = 0


class Plan:
    def __init__(self, terms: Dict[str, Any]) -> None:
        self.fixes: Dict[str, str] = terms.get("fixes") or {}
        self.loader: Optional[Dict[str, Any]] = terms.get("loader")
        self.trial: Optional[Dict[str, Any]] = terms.get("trial")
        self.collections: Optional[Thinned] = None
        self.unblocked_launches = False
        self._protection: Optional[Dict[str, Any]] = terms.get("protection")

    @classmethod
    def read(cls, path: str) -> "Plan":
        with open(path, encoding="utf-8") as file:
            return cls(json.load(file))

    def begin(self) -> None:
        """All that must be in place before the job's first import."""
        if self._protection is not None:
            _protect(self._protection)
        if self.trial is not None:
            random.seed(SEED)
            after_import("numpy.random", lambda module: module.seed(SEED))
        if self.fixes.get("gc") == "rare":
            import gc

            self.collections = Thinned(gc, "collect", skipped_result=0)
        if self.fixes.get("debug") == "off":
            self._unblock_launches()

    def _unblock_launches(self) -> None:
        environment: Any = type(os.environ)
        set_variable = environment.__setitem__

        def without_blocking(variables: Any, name: Any, value: Any) -> None:
            if name == "CUDA_LAUNCH_BLOCKING" and value == "1":
                self.unblocked_launches, value = True, "0"
            set_variable(variables, name, value)

        environment.__setitem__ = without_blocking
        if "CUDA_LAUNCH_BLOCKING" in os.environ:
            os.environ["CUDA_LAUNCH_BLOCKING"] = os.environ["CUDA_LAUNCH_BLOCKING"]


def _protect(terms: Dict[str, Any]) -> None:
    from .protect import trackers

    trackers.install(terms["scratch"], terms["allowed_hosts"])
    if terms["divert"]:
        from .protect.divert import Diversion
        from .protect.shadow import Shadow

        Diversion(Shadow(terms["scratch"], terms["overlaid"])).install()
