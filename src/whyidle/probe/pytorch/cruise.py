"""The cheap way through a step that is just like the one before it.

After a step's arithmetic the CPU's caches are cold, and the full hooks cost over 100 µs. So
between one step in detail and the next, only two clocks are read: around the fetch, and at the
update. Anything unusual lands the cruise, and the full hooks take over at once.
"""

from typing import Any, Callable, List, Tuple

import torch

from ..clock import now_ns
from ..transparent import wraps
from ..watch import Watch

DETAILED_FIRST_STEPS = 64
DETAIL_EVERY_NS = 500000000
NOBODY = 0

Function = Callable[..., Any]


class Cruise:
    def __init__(self, watch: Watch, on_landing: Callable[[], None]) -> None:
        self._watch = watch
        self._on_landing = on_landing
        compiler = getattr(torch, "compiler", None)
        self._is_compiling: Callable[[], bool] = getattr(
            compiler, "is_dynamo_compiling", lambda: False
        )
        self._steps: List[Tuple[int, int, int]] = []
        self.reset()

    def reset(self) -> None:
        self.on = False
        # By id: a reference would keep an abandoned iterator's workers alive.
        self._optimizer = self._iterator = NOBODY
        self._until_ns = 0
        self._most_steps = 0
        del self._steps[:]

    def begin(self, optimizer: int, iterator: int, most_steps: int) -> bool:
        """Call this at the end of a step. It declines if the next one is due in detail."""
        watch = self._watch
        if watch.steps < DETAILED_FIRST_STEPS:
            return False
        if watch.last_step_was_counted:
            self._until_ns = watch.step_start_ns + DETAIL_EVERY_NS
        if watch.step_start_ns + 2 * watch.typical_step_ns() >= self._until_ns:
            return False
        self.on, self._most_steps = True, most_steps
        self._optimizer, self._iterator = optimizer, iterator
        return True

    def land(self) -> None:
        if self.on:
            self.on = False
            self._optimizer = self._iterator = NOBODY
            self._watch.end_uncounted_steps(self._steps)
            del self._steps[:]
            self._on_landing()

    def last_step_end_ns(self) -> int:
        last = self._steps[-1:]
        return last[0][0] if last else self._watch.step_start_ns

    def around_update(
        self, bare: Function, hooked: Function, after: Callable[[Any], None]
    ) -> Function:
        watch, steps = self._watch, self._steps

        @wraps(bare, self._is_compiling)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if id(optimizer) != self._optimizer:
                return hooked(optimizer, *args, **kwargs)
            result = bare(optimizer, *args, **kwargs)
            end_ns = now_ns()
            if self.on and end_ns < self._until_ns and len(steps) < self._most_steps:
                steps.append((end_ns, watch.input_ns, watch.gc_total_ns))
            else:
                after(optimizer)
            return result

        return step

    def around_backward(self, bare: Function, hooked: Function) -> Function:
        """For hand-written updates, where each backward pass has so far followed one."""
        watch, steps = self._watch, self._steps

        @wraps(bare)
        def backward(*args: Any, **kwargs: Any) -> Any:
            end_ns = now_ns()
            if end_ns < self._until_ns and len(steps) < self._most_steps:
                steps.append((end_ns, watch.input_ns, watch.gc_total_ns))
                return bare(*args, **kwargs)
            self.land()
            return hooked(*args, **kwargs)

        return backward

    def around_fetch(self, bare: Function, hooked: Function) -> Function:
        watch = self._watch

        @wraps(bare, self._is_compiling)
        def fetch(iterator: Any) -> Any:
            if id(iterator) != self._iterator:
                return hooked(iterator)
            watch.depth += 1
            start_ns = now_ns() - watch.claimed_ns
            try:
                return bare(iterator)
            finally:
                watch.input_ns += now_ns() - watch.claimed_ns - start_ns
                watch.depth -= 1

        return fetch
