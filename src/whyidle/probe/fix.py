"""A change that is applied inside the job, and the set of them that a plan asks for."""

from typing import Any, Dict, Optional

from .plan import Plan
from .stacks import NO_STACK

ALREADY = "the job has that setting already"
READ_BACK_STEPS = (4, 64, 1024)


class Fix:
    """One change to the job, which can read back whether it is in force."""

    def __init__(self, value: str, loop: Any, plan: Plan) -> None:
        self.value = value
        self.loop = loop
        self.plan = plan
        self.stack = NO_STACK  # The line that an edit by hand would change.

    def install(self) -> None:
        """Runs as soon as its framework has been imported."""

    def after_first_step(self) -> None:
        """By now the job has built its model and made its own settings."""

    def obstacle(self) -> Optional[str]:
        """Why the fix has had no effect, or None if it has."""
        raise NotImplementedError


class FixSet:
    def __init__(self, loop: Any, plan: Plan) -> None:
        self.chosen: Dict[str, Fix] = {}
        self._loop = loop
        self._plan = plan
        self._begun = False
        self._read_backs = list(READ_BACK_STEPS)

    def offer(self, kinds: Dict[str, Any]) -> None:
        """A later offer of a name replaces an earlier one: Keras knows better than its back end."""
        for name, kind in kinds.items():
            if name in self._plan.fixes:
                fix = self.chosen[name] = kind(self._plan.fixes[name], self._loop, self._plan)
                self._loop.hooks.attempt(name, fix.install)

    def after_first_step(self) -> None:
        for name, fix in self.chosen.items():
            self._loop.hooks.attempt(name, fix.after_first_step)

    def after_step(self) -> None:
        if not self._begun:
            self._begun = True
            self.after_first_step()
        due = self._read_backs and self._loop.watch.steps >= self._read_backs[0]
        if due and self._loop.trial is None:
            del self._read_backs[0]
            self.read_back()

    def read_back(self) -> None:
        hooks, journal = self._loop.hooks, self._loop.watch.journal
        for name, value in self._plan.fixes.items():
            fix = self.chosen.get(name)
            if fix is None:
                journal.write("fix", name, value, "it is for another framework", NO_STACK)
                continue
            obstacle = hooks.attempt(name, fix.obstacle)
            if name in hooks.failed:
                obstacle = "it does not fit this version of the framework"
            journal.write("fix", name, value, obstacle, fix.stack)
