"""What a fix is asked as a Keras model is compiled and fitted."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional

from ...core.fix import NOT_FITTED, Fix, FixSet
from ..graph_runtime import Calls


class KerasJob(NamedTuple):
    package: str
    can_refit: Callable[[], bool]
    calls: Optional[Calls]  # None on PyTorch.


class KerasFix(Fix[KerasJob]):
    waits_for_first_step = False
    is_traced_in = False  # So that it needs compiled functions of its own.
    hindrance: Optional[str] = NOT_FITTED

    def can_switch(self) -> bool:
        return self.job.can_refit()

    def before_compile(self, model: Any) -> None:
        pass

    def before_fit(self, model: Any, arguments: Dict[str, Any]) -> Optional[str]:
        """Change the model or the arguments. Return what kept the fix from taking effect."""
        raise NotImplementedError

    def obstacle(self) -> Optional[str]:
        return self.hindrance


def switched_on(fixes: FixSet) -> List[KerasFix]:
    return [each for each in fixes.all if isinstance(each, KerasFix) and each.is_on]
