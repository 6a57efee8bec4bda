"""A change that is applied inside the job, and the set of them that a plan asks for."""

from typing import Any, Dict, List, Optional, Tuple

from .plan import Plan
from .stacks import NO_STACK

ALREADY = "the job has that setting already"
NOT_FITTED = "the job does not train through Model.fit"
SWITCHED_OFF = "switched itself off"  # The journal's readers look for these words.
READ_BACK_STEPS = (4, 16, 64, 256, 1024)


class Fix:
    """One change to the job, which can read back whether it is in force."""

    def __init__(self, value: str, loop: Any, plan: Plan) -> None:
        self.value = value
        self.loop = loop
        self.plan = plan
        self.stack = NO_STACK  # The line that an edit by hand would change.
        self.off: Optional[str] = None  # When and why it gave up.

    def switch_off(self, reason: str) -> None:
        """For what it cannot handle. The job goes on as it would have without it."""
        if self.off is None:
            self.off = "%s in step %d: %s" % (SWITCHED_OFF, self.loop.watch.steps + 1, reason)
            self.loop.fixes.read_back(only=self)

    def install(self) -> None:
        """Runs as soon as its framework has been imported."""

    def after_first_step(self) -> None:
        """By now the job has built its model and made its own settings."""

    def obstacle(self) -> Optional[str]:
        """Why the fix has had no effect, or None if it has."""
        raise NotImplementedError


class FixSet:
    """Keras and the framework beneath it may each have a fix of one name. Both are applied."""

    def __init__(self, loop: Any, plan: Plan) -> None:
        self.chosen: List[Tuple[str, Fix]] = []
        self._loop = loop
        self._plan = plan
        self._begun = False
        self._read_backs = list(READ_BACK_STEPS)

    def offer(self, kinds: Dict[str, Any]) -> List[Tuple[str, Any]]:
        """Installs, and returns, those that the plan asks for."""
        values = self._plan.fixes
        taken = [(n, kinds[n](values[n], self._loop, self._plan)) for n in kinds if n in values]
        for name, fix in taken:
            self._loop.hooks.attempt(name, fix.install)
        self.chosen += taken
        return taken

    def after_first_step(self) -> None:
        for name, fix in self.chosen:
            self._loop.hooks.attempt(name, fix.after_first_step)

    def after_step(self) -> None:
        if not self._begun:
            self._begun = True
            self.after_first_step()
        due = self._read_backs and self._loop.watch.steps >= self._read_backs[0]
        if due and self._loop.trial is None:
            del self._read_backs[0]
            self.read_back()

    def read_back(self, only: Optional[Fix] = None) -> None:
        hooks = self._loop.hooks
        for name, value in self._plan.fixes.items():
            fixes = [fix for each, fix in self.chosen if each == name]
            if only is not None and only not in fixes:
                continue
            results = [(fix.off or hooks.attempt(name, fix.obstacle), fix.stack) for fix in fixes]
            results.sort(key=lambda result: (result[0] is not None, result[0] == NOT_FITTED))
            obstacle, stack = results[0] if results else ("it is for another framework", NO_STACK)
            if name in hooks.failed:
                obstacle = "it does not fit this version of the framework"
            self._loop.watch.journal.write("fix", name, value, obstacle, stack)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return ("%s: %s" % (type(error).__name__, lines[0] if lines else ""))[:200].rstrip(". ")
