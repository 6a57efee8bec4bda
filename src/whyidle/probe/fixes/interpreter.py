"""Fixes to Python itself and to the environment, whatever the framework."""

import functools
import gc
import operator
import os
from typing import Any, Callable, Dict, Optional, Sequence

from ..core.clock import now_ns
from ..core.fix import Fix
from ..core.heap import resident_bytes
from ..core.transparent import wraps

REST_PER_UNIT_OF_WORK = 100
ROUTINE_CALLS = 16
GARBAGE_SHARE, GARBAGE_BYTES = 0.02, 32 * 2**20


class Growth:
    """In the real run, only a routine collection is skipped, and only while garbage is little."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._latest_calls: Dict[int, int] = {}  # By stack.
        self._read: Callable[[], Sequence[int]] = lambda: (
            resident_bytes(),
            loop.runtime.device_bytes(),
        )
        self._limits: Sequence[float] = (0, 0)

    def is_needed(self) -> bool:
        """One between two stages may free a whole model, which has caused no growth."""
        stack, call = self._loop.watch.here(), self._loop.calls_so_far()
        latest, self._latest_calls[stack] = self._latest_calls.get(stack, call), call
        return not 0 < call - latest <= ROUTINE_CALLS or any(
            map(operator.gt, self._read(), self._limits)
        )

    def collect(self, collect: Callable[[], Any], is_early: bool) -> Any:
        before, found = self._read(), collect()
        limits = [each + max(GARBAGE_SHARE * each, GARBAGE_BYTES) for each in self._read()]
        if not (is_early and found):  # Growth that is no garbage is the job's new level.
            # If one step left that much, there may be no room for a second step's.
            self._limits = (0, 0) if any(map(operator.gt, before, limits)) else limits
        return found


class Throttled:
    """Lets a call that frees memory through only so often that it takes little of the time."""

    def __init__(self, owner: Any, name: str, skipped_result: Any = None) -> None:
        # Set only in training: before that, such calls free what loading left behind.
        self.on_skip: Optional[Callable[[], None]] = None
        self._due_ns = 0
        self.growth: Optional[Growth] = None
        original = getattr(owner, name)

        @wraps(original)
        def throttled(*args: Any, **kwargs: Any) -> Any:
            if self.on_skip is None:
                return original(*args, **kwargs)
            start_ns = now_ns()
            is_early = start_ns < self._due_ns
            if not (self.growth and self.growth.is_needed()) and is_early:
                self.on_skip()
                return skipped_result
            call = functools.partial(original, *args, **kwargs)
            result = self.growth.collect(call, is_early) if self.growth else call()
            if not is_early:
                self._due_ns = start_ns + REST_PER_UNIT_OF_WORK * (now_ns() - start_ns)
            return result

        setattr(owner, name, throttled)

    def switch(self, on_skip: Optional[Callable[[], None]]) -> None:
        """Time passes for it only while it is on."""
        if (on_skip is None) != (self.on_skip is None):
            self._due_ns += now_ns() if on_skip else -now_ns()
        self.on_skip = on_skip


class RareCalls(Fix):
    is_safe_online = True
    throttled: Throttled
    _skipped = False

    def turn(self, on: bool) -> None:
        self.is_on = on
        self.throttled.switch(self._on_skip if on else None)

    def _on_skip(self) -> None:
        self._skipped = True
        self.note_line()

    def obstacle(self) -> Optional[str]:
        return None if self._skipped else "the job made no such call that could be skipped"


class Collections(RareCalls):
    def install(self) -> None:
        if self.loop.online_trial is not None:
            self.throttled.growth = Growth(self.loop)

    def turn(self, on: bool) -> None:
        if self.value == "rare":
            return super().turn(on)
        self.is_on = on
        return gc.freeze() if on else gc.unfreeze()

    def obstacle(self) -> Optional[str]:
        if self.value == "rare":
            return super().obstacle()
        return None if gc.get_freeze_count() else "the job unfreezes its objects"


class LaunchBlocking:
    held_off = False


def before_imports(fixes: Dict[str, str], may_switch: bool) -> None:
    if may_switch or fixes.get("gc") == "rare":  # The job may import the function by name.
        Collections.throttled = Throttled(gc, "collect", skipped_result=0)
    if fixes.get("debug") == "off":
        environment: Any = type(os.environ)
        set_variable = environment.__setitem__

        def without_blocking(variables: Any, name: Any, value: Any) -> None:
            if name == "CUDA_LAUNCH_BLOCKING" and value == "1":
                LaunchBlocking.held_off, value = True, "0"
            set_variable(variables, name, value)

        environment.__setitem__ = without_blocking
        if "CUDA_LAUNCH_BLOCKING" in os.environ:
            os.environ["CUDA_LAUNCH_BLOCKING"] = os.environ["CUDA_LAUNCH_BLOCKING"]
