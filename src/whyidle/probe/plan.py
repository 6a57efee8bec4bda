"""What the launcher asks of this job beyond watching it: fixes, and a trial's first block."""

import json
import random
from typing import Any, Dict, List, Optional

from .core.imports import after_import

SEED = 0


class Plan:
    def __init__(self, path: str) -> None:
        """Also does all that must be done before the job's first import."""
        with open(path, encoding="utf-8") as file:
            terms = json.load(file)
        self.fixes: Dict[str, str] = terms["fixes"]
        self.loader: Optional[Dict[str, Any]] = terms["loader"]
        self.trial: Optional[Dict[str, Any]] = terms["trial"]
        self.online: Optional[List[str]] = terms["online"]
        if terms["protection"] is not None:
            _protect(terms["protection"])
        if self.trial is not None:
            random.seed(SEED)
            after_import("numpy.random", lambda module: module.seed(SEED))
        from .fixes import interpreter

        interpreter.before_imports(self.fixes, bool(self.trial) or "gc" in (self.online or ()))


def _protect(terms: Dict[str, Any]) -> None:
    from .protect import trackers
    from .protect.hosts import Endpoint
    from .protect.network import Requests

    allowed = [Endpoint(*each) for each in terms["allowed_hosts"]]
    Requests(terms["scratch"], allowed, terms["is_supervised"]).install()
    trackers.install(terms["scratch"])
    if terms["divert"]:
        from .protect.divert import Diversion
        from .protect.shadow import Shadow

        Diversion(Shadow(terms["scratch"], terms["overlaid"], terms["shared_entries"])).install()
