"""A switch that changes the running job, and the set of them that a plan asks for."""

from typing import Any, Dict, List, Optional, Tuple

from . import records
from .stacks import NO_STACK

ALREADY = "the job has that setting already"
NOT_FITTED = "the job does not train through Model.fit"
READ_BACK_STEPS = (4, 16, 64, 256, 1024)


class Fix:
    """Its wrappers stay in place, and do nothing while `is_on` is false."""

    # One that changes how a loader or a model is built cannot be turned between two steps.
    can_turn = True

    def __init__(self, value: str, loop: Any) -> None:
        self.value = value
        self.loop = loop
        self.is_on = True
        self.stack = NO_STACK  # The line that an edit by hand would change.
        self.gave_up: Optional[str] = None  # When and why.

    def install(self) -> None:
        """Runs as soon as its framework has been imported."""

    def after_first_step(self) -> None:
        """By now the job has built its model and made its own settings."""
        self.turn(self.is_on)

    def turn(self, on: bool) -> None:
        self.is_on = on

    def obstacle(self) -> Optional[str]:
        """The read-back: why the fix has had no effect, or None if it has."""
        raise NotImplementedError

    def note_line(self) -> None:
        if self.stack == NO_STACK:
            self.stack = self.loop.watch.here()

    def give_up(self, reason: str) -> None:
        """For what it cannot handle. The job goes on as it would have without it."""
        if self.gave_up is None:
            self.gave_up = "switched itself off in step %d: %s" % (
                self.loop.watch.steps + 1,
                reason,
            )
            self.turn(False)
            self.loop.fixes.read_back(only=self)


class FixSet:
    """A trainer and the framework beneath it may each have a fix of one name. Both are applied."""

    def __init__(self, loop: Any, values: Dict[str, str]) -> None:
        self.chosen: List[Tuple[str, Fix]] = []
        self._loop = loop
        self._values = values
        self._begun = False
        self._read_backs = list(READ_BACK_STEPS) if values else []

    def offer(self, kinds: Dict[str, Any]) -> List[Tuple[str, Any]]:
        """Installs, and returns, those that the plan asks for."""
        taken = [(n, kinds[n](self._values[n], self._loop)) for n in kinds if n in self._values]
        for name, fix in taken:
            self._loop.hooks.attempt(name, fix.install)
        self.chosen += taken
        return taken

    def _named(self, name: str) -> List[Fix]:
        return [fix for each, fix in self.chosen if each == name]

    def turn(self, name: str, on: bool) -> bool:
        """Call this between steps, after the first. False if the fix cannot be turned."""
        fixes = self._named(name)
        if not fixes or any(fix.gave_up or not fix.can_turn for fix in fixes):
            return False
        for fix in fixes:
            self._loop.hooks.attempt(name, fix.turn, on)
        self.read_back(only=fixes[0])
        return name not in self._loop.hooks.failed

    def after_step(self) -> None:
        if not self._begun:
            self._begun = True
            for name, fix in self.chosen:
                self._loop.hooks.attempt(name, fix.after_first_step)
        due = self._read_backs and self._loop.watch.steps >= self._read_backs[0]
        if due and self._loop.trial is None:
            del self._read_backs[0]
            self.read_back()

    def read_back(self, only: Optional[Fix] = None) -> None:
        for name, value in self._values.items():
            if only is None or only in self._named(name):
                states = [self._state(name, fix) for fix in self._named(name)]
                unknown = records.FixState(
                    name, value, "it is for another framework", False, NO_STACK
                )
                states.sort(
                    key=lambda each: (each.obstacle is not None, each.obstacle == NOT_FITTED)
                )
                self._loop.watch.journal.write(states[0] if states else unknown)

    def _state(self, name: str, fix: Fix) -> records.FixState:
        hooks = self._loop.hooks
        obstacle = hooks.attempt(name, fix.obstacle) if fix.is_on else fix.gave_up or "it is off"
        if name in hooks.failed:
            obstacle = "it does not fit this version of the framework"
        return records.FixState(
            name, fix.value, obstacle, obstacle == (fix.gave_up or ""), fix.stack
        )


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return ("%s: %s" % (type(error).__name__, lines[0] if lines else ""))[:200].rstrip(". ")
