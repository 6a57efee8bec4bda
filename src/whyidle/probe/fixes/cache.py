"""The switch of the decoders' cache, which all the job's processes follow."""

import os
from typing import Any, Dict, Optional

from ..core.fix import Fix
from .decoders import LINK_NAME
from .shared_store import FILLING, OFF, ON, RELEASED, SharedStore

# In the sandbox a job goes round so many examples, which then cost what they do in a second epoch.
POOL_EXAMPLES = 256
SHORT_OF_MEMORY = "the machine was short of memory"


class Cache(Fix[Any]):
    """With the value "fill" it stores answers and gives none, as a real run's other arm must."""

    waits_for_first_step = False
    needs_repeated_examples = True
    store: Optional[SharedStore] = None

    def apply(self) -> None:
        link = os.path.join(self.watch.journal.folder, LINK_NAME)
        store = self.store = self.store or SharedStore.open(link) or SharedStore.create(link)
        assert store is not None
        self.patches.on_undo(lambda: store.set_state(OFF))
        store.set_state(FILLING if self.value == "fill" else ON)

    def facts(self) -> Dict[str, Any]:
        tally = self.store.tally if self.store else None
        if not (tally and tally.entries):
            return {}
        return {"cache_capacity": tally.capacity, "storing_ns": tally.storing_ns // tally.entries}

    def obstacle(self) -> Optional[str]:
        if not hasattr(os, "preadv"):
            return "it needs Python 3.7 or later"
        if self.store and self.store.state == RELEASED:
            self.give_up(SHORT_OF_MEMORY)
            return self.gave_up
        return None if self.store and self.store.tally.entries else "it calls no known decoder"
