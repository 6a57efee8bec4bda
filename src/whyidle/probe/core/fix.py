"""A change to the running job that can be switched on and off, and the set that a plan asks for."""

from typing import Any, Callable, Dict, Generic, List, Optional, Tuple, Type, TypeVar

from ..plan import Plan
from . import records
from .literals import without_secret_words
from .patches import Patches
from .stacks import NO_STACK
from .watch import Watch

ALREADY = "the job has that setting already"
NOT_FITTED = "the job does not train through Model.fit"
READ_BACK_STEPS = (4, 16, 64, 256, 1024)
Parts = TypeVar("Parts")  # What a framework's adapter shows its fixes of the job.


class Fix(Generic[Parts]):
    """A subclass makes its changes in `apply`, through `patches`. Switching off undoes them."""

    # By then the job has built its model and made its own settings.
    waits_for_first_step = True
    needs_repeated_examples = False  # To show its gain in a short trial.

    def __init__(self, name: str, value: str, watch: Watch, job: Parts) -> None:
        self.name, self.value = name, value
        self.watch, self.job = watch, job
        self.patches = Patches()
        self.is_on = False
        self.is_from_start = False  # Or else a trial switches it.
        self.stack = NO_STACK  # The line that an edit by hand would change.
        self.gave_up: Optional[str] = None  # When and why.
        self.on_giving_up: Callable[[Fix[Parts]], None] = lambda fix: None
        self.prepare()

    def prepare(self) -> None:
        """Set up the fix's own state. This must not change the job."""

    def can_switch(self) -> bool:
        """Whether it can go on and off between two steps. Otherwise a trial needs a new start."""
        return True

    def apply(self) -> None:
        """Change the job."""

    def release(self) -> None:
        """Free what the fix holds, since it is off and may stay so."""

    def obstacle(self) -> Optional[str]:
        """Read the fix back from the job. Return why it has had no effect, or None if it has."""
        raise NotImplementedError

    def line(self) -> int:
        """Return the stack of the line that an edit by hand would change."""
        return self.stack

    def facts(self) -> Dict[str, Any]:
        """Return further fields for the result of a sandboxed block."""
        return {}

    def note_line(self) -> None:
        if self.stack == NO_STACK:
            self.stack = self.watch.stacks.here()

    def switch(self, on: bool) -> None:
        was_on, self.is_on = self.is_on, on and self.gave_up is None
        if not self.is_on:
            self.patches.undo()
        elif not was_on:
            self.apply()

    def give_up(self, reason: str) -> None:
        """Switch off for good, at something that the fix cannot handle."""
        if self.gave_up is None:
            step = self.watch.steps.count + 1
            self.gave_up, self.is_on = "switched itself off in step %d: %s" % (step, reason), False
            self.patches.undo()
            self.on_giving_up(self)


class FixSet:
    """A trainer and the framework beneath it may each have a fix of one name. Both are applied."""

    def __init__(self, watch: Watch, plan: Plan) -> None:
        self.all: List[Fix[Any]] = []  # That are or have been on, in the order of application.
        self._watch, self._plan = watch, plan
        self._kinds: List[Tuple[str, Type[Fix[Any]], Any]] = []
        self._switched: Dict[str, str] = {}
        self._has_stepped = False
        self._read_backs = list(READ_BACK_STEPS) if plan.fixes and not plan.trial else []

    def offer(self, kinds: Dict[str, Type[Fix[Parts]]], job: Parts) -> None:
        """Add a framework's fixes, in the order of application."""
        offered = [(name, kind, job) for name, kind in kinds.items() if self._plan.may_use(name)]
        self._kinds += offered
        self._create(self._plan.fixes, offered)
        self._switch()

    def _create(self, values: Dict[str, str], kinds: List[Tuple[str, Type[Fix[Any]], Any]]) -> None:
        for name, kind, job in kinds:
            if name in values:
                fix = kind(name, values[name], self._watch, job)
                fix.is_from_start = name in self._plan.fixes
                fix.on_giving_up = lambda each: self._watch.journal.write(self._state(each))
                self.all.append(fix)
        order = [name for name, _, _ in self._kinds]
        self.all.sort(key=lambda fix: order.index(fix.name))

    def switch_to(self, values: Dict[str, str], releases: bool = False) -> None:
        """Switch these fixes on, and all others off but the plan's. Call this between steps."""
        known = {(fix.name, fix.value) for fix in self.all}
        self._create(dict(values.items() - known), self._kinds)
        self._switched = values
        self._switch()
        for fix in self.all:
            if releases and not fix.is_on:
                self._watch.hooks.attempt(fix.name, fix.release)

    def _switch(self) -> None:
        hooks, values = self._watch.hooks, self._values()
        due = [fix for fix in self.all if self._has_stepped or not fix.waits_for_first_step]
        for fix in reversed(due):
            if values.get(fix.name) != fix.value:
                fix.switch(False)
        for fix in due:
            if values.get(fix.name) == fix.value:
                hooks.attempt(fix.name, fix.switch, True)
            if fix.name in hooks.failed:  # It may have been left half on.
                fix.switch(False)

    def _values(self) -> Dict[str, str]:
        return {**self._plan.fixes, **self._switched}

    def facts(self) -> Dict[str, Any]:
        return {name: each for fix in self.all if fix.is_on for name, each in fix.facts().items()}

    def unswitchable(self) -> List[str]:
        fixes = (kind(name, "", self._watch, job) for name, kind, job in self._kinds)
        return [fix.name for fix in fixes if not fix.can_switch()]

    def after_step(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._switch()
        if self._read_backs and self._watch.steps.count >= self._read_backs[0]:
            del self._read_backs[0]
            self.read_back()

    def read_back(self) -> List[records.FixState]:
        """Journal, and return, whether each fix that should be on has taken effect."""
        written = []
        for name, value in self._values().items():
            states = [self._state(n) for n in self.all if (n.name, n.value) == (name, value)]
            states.sort(key=lambda each: (each.obstacle is not None, each.obstacle == NOT_FITTED))
            unknown = records.FixState(name, value, "it is for another framework", False, NO_STACK)
            written.append(states[0] if states else unknown)
            self._watch.journal.write(written[-1])
        return written

    def _state(self, fix: Fix[Any]) -> records.FixState:
        hooks = self._watch.hooks
        obstacle = fix.gave_up or hooks.attempt(fix.name, fix.obstacle)
        if fix.name in hooks.failed:
            obstacle = "it does not fit this version of the framework"
        return records.FixState(
            fix.name, fix.value, obstacle, obstacle == (fix.gave_up or ""), fix.line()
        )


def first_line(error: BaseException) -> str:
    lines = without_secret_words(str(error)).strip().splitlines()
    return ("%s: %s" % (type(error).__name__, lines[0] if lines else ""))[:200].rstrip(". ")
