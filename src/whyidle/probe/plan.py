"""What the launcher asks of this job beyond watching it: fixes, and blocks of steps to time."""

import json
import random
from typing import Any, Dict, List, NamedTuple, Optional

from .core.imports import after_import

SEED = 0


class Block(NamedTuple):
    """A stretch of a trial. The launcher's type of this name explains the fields."""

    settle_calls: int
    timed_calls: int
    least_s: float
    least_calls: int
    most_s: float
    most_calls: Optional[int]
    fixes: Dict[str, str]
    kept: Dict[str, str]
    begins_comparison: bool
    counts: bool
    checks: bool
    diagnosis: Optional[str]
    keeps_snapshot: bool
    moves_snapshot: bool
    replay: Optional[str]
    first_batch: int
    held_examples: int
    variables: Dict[str, List[str]]
    fingerprints: bool
    takes_turns: bool


class Plan(NamedTuple):
    fixes: Dict[str, str]  # Applied from the start.
    loader: Optional[Dict[str, Any]] = None  # The training loader's identity.
    trial: Optional[Block] = None  # The first block.
    online: Optional[List[str]] = None  # In the user's real run: the fixes that may be tried.
    ports: Optional[Dict[str, int]] = None
    full_precision: bool = False

    @property
    def is_sandboxed(self) -> bool:
        """Whether this is a job of `tune`, which may be seeded, kept waiting and rewound."""
        return self.trial is not None and self.online is None

    def may_use(self, fix: str) -> bool:
        return fix in self.fixes or self.is_sandboxed or fix in (self.online or ())


def load(path: str) -> Plan:
    """Read a plan, and do what it needs before the job's first import."""
    with open(path, encoding="utf-8") as file:
        terms = json.load(file)
    if terms["sources"]:
        from .core import edited

        edited.install(terms["sources"])
    terms["trial"] = terms["trial"] and Block(**terms["trial"])
    plan = Plan(*(terms[name] for name in Plan._fields))
    if plan.full_precision:
        from .adapters import full_precision

        full_precision.install()
    if terms["protection"] is not None:
        _protect(terms["protection"])
    if plan.is_sandboxed:
        random.seed(SEED)
        after_import("numpy.random", lambda module: module.seed(SEED))
    if plan.fixes.get("debug") == "off":
        from .fixes.interpreter import LaunchBlocking

        LaunchBlocking.hold_off()
    return plan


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

        shadow = Shadow(terms["scratch"], terms["overlaid"], terms["shared_entries"])
        Diversion(shadow).install()
        if terms["revised_folder"]:
            from .core import edited

            edited.import_from_copy(terms["revised_folder"], shadow.root)
