"""Fixes to Python itself and to the environment, whatever the framework."""

import atexit
import gc
import operator
import os
from typing import Any, Callable, Dict, Optional, Sequence, Tuple

from ..core.clock import now_ns
from ..core.fix import Fix
from ..core.heap import resident_bytes
from ..core.patches import Interceptor, lasting

REST_PER_UNIT_OF_WORK = 100
ROUTINE_CALLS = 16
GARBAGE_SHARE, GARBAGE_BYTES = 0.02, 32 * 2**20


class RareCalls(Fix[Any]):
    """Skips routine calls that free memory, so that those left take 1% of the time."""

    skipped_result: Any = None

    def prepare(self) -> None:
        self._skipped = False
        self._due_ns = 0
        self._sites: Dict[int, Tuple[int, bool]] = {}  # By stack: its latest step, and if routine.

    def calls(self) -> Interceptor:
        """Return where the function's calls can be taken over."""
        raise NotImplementedError

    def apply(self) -> None:
        self.patches.replace(self.calls(), "around", self.around)
        # Time passes for it only while it is on.
        self._due_ns += now_ns()
        self.patches.on_undo(lambda: setattr(self, "_due_ns", self._due_ns - now_ns()))

    def around(self, call: Callable[[], Any]) -> Any:
        start_ns = now_ns()
        is_early = start_ns < self._due_ns
        if self._is_routine() and is_early and not self.is_needed():
            self._skipped = True
            self.note_line()
            return self.skipped_result
        result = self.make_call(call, is_early)
        if not is_early:
            self._due_ns = start_ns + REST_PER_UNIT_OF_WORK * (now_ns() - start_ns)
        return result

    def _is_routine(self) -> bool:
        """Whether this line also ran in a recent step. One between stages may free a model."""
        stack, step = self.watch.stacks.here(), self.watch.steps.calls
        latest, is_routine = self._sites.get(stack, (step, False))
        self._sites[stack] = step, is_routine if step == latest else step - latest <= ROUTINE_CALLS
        return self._sites[stack][1]

    def is_needed(self) -> bool:
        """Whether skipping this call could leave the job short of memory."""
        raise NotImplementedError

    def make_call(self, call: Callable[[], Any], is_early: bool) -> Any:
        return call()

    def obstacle(self) -> Optional[str]:
        return None if self._skipped else "the job made no such call that could be skipped"


class Collections(RareCalls):
    skipped_result = 0
    _limits: Sequence[float] = (0, 0)

    def calls(self) -> Interceptor:
        return self.watch.spans.collections.forced

    def apply(self) -> None:
        super().apply()
        if self.value == "freeze":
            gc.freeze()
            # At exit, frozen objects would never be finalised, nor their files flushed.
            atexit.register(gc.unfreeze)
            self.patches.on_undo(lambda: atexit.unregister(gc.unfreeze))
            self.patches.on_undo(gc.unfreeze)

    def around(self, call: Callable[[], Any]) -> Any:
        if self.value == "rare":
            return super().around(call)
        if self._is_routine():
            return call()
        gc.unfreeze()
        try:
            return call()
        finally:
            gc.freeze()

    def _read_memory(self) -> Tuple[int, int]:
        return resident_bytes(), self.watch.runtime.device_bytes()

    def is_needed(self) -> bool:
        return any(map(operator.gt, self._read_memory(), self._limits))

    def make_call(self, call: Callable[[], Any], is_early: bool) -> Any:
        before, found = self._read_memory(), call()
        limits = [each + max(GARBAGE_SHARE * each, GARBAGE_BYTES) for each in self._read_memory()]
        if not (is_early and found):  # Growth that is no garbage is the job's new level.
            # If one step left that much, there may be no room for a second step's.
            self._limits = (0, 0) if any(map(operator.gt, before, limits)) else limits
        return found

    def obstacle(self) -> Optional[str]:
        if self.value == "rare":
            return super().obstacle()
        return None if gc.get_freeze_count() else "the job unfreezes its objects"


class LaunchBlocking:
    held_off = False

    @classmethod
    def hold_off(cls) -> None:
        """Keep CUDA_LAUNCH_BLOCKING at 0 for good. This must run before the job's first import."""
        environment: Any = type(os.environ)
        set_variable = environment.__setitem__

        def without_blocking(variables: Any, name: Any, value: Any) -> None:
            if name == "CUDA_LAUNCH_BLOCKING" and value == "1":
                cls.held_off, value = True, "0"
            set_variable(variables, name, value)

        lasting.replace(environment, "__setitem__", without_blocking)
        if "CUDA_LAUNCH_BLOCKING" in os.environ:
            os.environ["CUDA_LAUNCH_BLOCKING"] = os.environ["CUDA_LAUNCH_BLOCKING"]
