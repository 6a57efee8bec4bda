from typing import Any, Optional

from ...plan import Plan
from ...stacks import NO_STACK

ALREADY = "the job has that setting already"


class Fix:
    """One change to the job, which can read back whether it is in force."""

    def __init__(self, value: str, loop: Any, plan: Plan) -> None:
        self.value = value
        self.loop = loop
        self.plan = plan
        self.stack = NO_STACK  # The line that an edit by hand would change.

    def install(self) -> None:
        """Runs as soon as torch has been imported."""

    def after_first_step(self) -> None:
        """By now the job has built its model and made its own settings."""

    def obstacle(self) -> Optional[str]:
        """Why the fix has had no effect, or None if it has."""
        raise NotImplementedError
