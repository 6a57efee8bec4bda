"""A switch that changes the running job, and the set of them that a plan asks for."""

from typing import Any, Dict, List, Optional, Tuple

from . import records
from .literals import without_secret_words
from .stacks import NO_STACK

ALREADY = "the job has that setting already"
NOT_FITTED = "the job does not train through Model.fit"
READ_BACK_STEPS = (4, 16, 64, 256, 1024)


class Fix:
    """Its wrappers stay in place, and do nothing while `is_on` is false."""

    def __init__(self, value: str, loop: Any) -> None:
        self.value = value
        self.loop = loop
        self.is_on = True
        self.stack = NO_STACK  # The line that an edit by hand would change.
        self.gave_up: Optional[str] = None  # When and why.

    @classmethod
    def prepare(cls, loop: Any) -> None:
        """What must be in place before the first step, if a trial may want the fix later."""

    def can_turn(self) -> bool:
        """Whether it can be installed and turned between two steps. Otherwise it costs a start."""
        return True

    def install(self) -> None:
        """Runs once its framework has been imported, or when a trial first wants it."""

    def release(self) -> None:
        """It is off, and may stay so: free what it holds."""

    def after_first_step(self) -> None:
        """By now the job has built its model and made its own settings."""
        self.turn(self.is_on)

    def turn(self, on: bool) -> None:
        self.is_on = on and self.gave_up is None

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
                self.loop.watch.steps + len(self.loop.fast_steps) + 1,
                reason,
            )
            self.turn(False)
            self.loop.fixes.read_back(only=self)


class FixSet:
    """A trainer and the framework beneath it may each have a fix of one name. Both are applied."""

    def __init__(self, loop: Any, values: Dict[str, str]) -> None:
        self._loop = loop
        self._from_start = values
        self._switched: Dict[str, str] = {}
        self._kinds: List[Tuple[str, Any]] = []  # In the order of application.
        self._fixes: Dict[Tuple[str, str], List[Fix]] = {}
        self._begun = False
        self._read_backs = list(READ_BACK_STEPS) if values else []

    def offer(self, kinds: Dict[str, Any]) -> List[Tuple[str, Any]]:
        """Installs, and returns, those that the plan applies from the start."""
        loop, taken = self._loop, []
        if loop.online_trial is not None:
            kinds = {name: kind for name, kind in kinds.items() if name in loop.plan.online}
        self._kinds += kinds.items()
        for name, kind in kinds.items():
            if name in self._from_start or loop.trial or loop.online_trial:
                loop.hooks.attempt(name, kind.prepare, loop)
            if name in self._from_start:
                fix = kind(self._from_start[name], loop)
                loop.hooks.attempt(name, fix.install)
                self._fixes.setdefault((name, fix.value), []).append(fix)
                taken.append((name, fix))
        return taken

    def _each(self, values: Dict[str, str]) -> List[Tuple[str, Fix]]:
        names = [name for name in dict(self._kinds) if name in values]
        return [(name, fix) for name in names for fix in self._fixes.get((name, values[name]), ())]

    def switched_on(self) -> List[Tuple[str, Fix]]:
        return self._each(self._switched)

    def installed(self) -> List[Tuple[str, Fix]]:
        """Return those that are on or have been, in the order of application."""
        order = list(dict(self._kinds))
        found = [(name, fix) for (name, _), fixes in self._fixes.items() for fix in fixes]
        return sorted(found, key=lambda each: order.index(each[0]))

    def unswitchable(self) -> List[str]:
        return [name for name, kind in self._kinds if not kind("", self._loop).can_turn()]

    def switch_to(self, values: Dict[str, str], releases: bool = False) -> None:
        """Call this between steps, after the first."""
        attempt = self._loop.hooks.attempt
        new = {
            (name, value): [kind(value, self._loop) for each, kind in self._kinds if each == name]
            for name, value in values.items()
            if (name, value) not in self._fixes
        }
        for name, fix in self.switched_on():
            if values.get(name) != fix.value:
                attempt(name, fix.turn, False)
        self._fixes.update(new)
        before, self._switched = self._switched, values
        for name, fix in self.switched_on():
            if (name, fix.value) in new:
                attempt(name, fix.install)
                attempt(name, fix.after_first_step)
            elif before.get(name) != fix.value:
                attempt(name, fix.turn, True)
        for (name, _), fixes in self._fixes.items():
            for fix in (each for each in fixes if each.is_on and name in self._loop.hooks.failed):
                fix.is_on = False  # A switch that has raised may have been left half on.
                self._loop.hooks.attempt("switching %s off" % name, fix.turn, False)
        for (name, value), fixes in self._fixes.items() if releases else ():
            for fix in fixes if value not in (values.get(name), self._from_start.get(name)) else ():
                attempt(name, fix.release)

    def after_step(self) -> None:
        if not self._begun:
            self._begun = True
            for name, fix in self._each(self._from_start):
                self._loop.hooks.attempt(name, fix.after_first_step)
        due = self._read_backs and self._loop.watch.steps >= self._read_backs[0]
        if due and self._loop.trial is None:
            del self._read_backs[0]
            self.read_back()

    def read_back(self, only: Optional[Fix] = None) -> List[records.FixState]:
        written = []
        for name, value in {**self._from_start, **self._switched}.items():
            fixes = self._fixes.get((name, value), [])
            if only is None or only in fixes:
                states = [self._state(name, fix) for fix in fixes]
                unknown = records.FixState(name, value, "it is for another framework", False, -1)
                states.sort(
                    key=lambda each: (each.obstacle is not None, each.obstacle == NOT_FITTED)
                )
                written.append(states[0] if states else unknown)
                self._loop.watch.journal.write(written[-1])
        return written

    def _state(self, name: str, fix: Fix) -> records.FixState:
        hooks = self._loop.hooks
        obstacle = fix.gave_up or hooks.attempt(name, fix.obstacle)
        if name in hooks.failed:
            obstacle = "it does not fit this version of the framework"
        return records.FixState(
            name, fix.value, obstacle, obstacle == (fix.gave_up or ""), fix.stack
        )


def first_line(error: BaseException) -> str:
    lines = without_secret_words(str(error)).strip().splitlines()
    return ("%s: %s" % (type(error).__name__, lines[0] if lines else ""))[:200].rstrip(". ")
