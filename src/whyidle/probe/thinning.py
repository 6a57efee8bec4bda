"""Lets a tidying call through only so often that it takes a small share of the time."""

from typing import Any, Callable, Optional

from .clock import now_ns
from .transparent import wraps

REST_PER_UNIT_OF_WORK = 100


class Thinned:
    def __init__(self, owner: Any, name: str, skipped_result: Any = None) -> None:
        # Set once training has begun: before that, such calls free what loading left behind.
        self.locate: Optional[Callable[[], int]] = None
        self.skipped_at: Optional[int] = None
        self._due_ns = 0
        original = getattr(owner, name)

        @wraps(original)
        def thinned(*args: Any, **kwargs: Any) -> Any:
            if self.locate is None:
                return original(*args, **kwargs)
            start_ns = now_ns()
            if start_ns < self._due_ns:
                if self.skipped_at is None:
                    self.skipped_at = self.locate()
                return skipped_result
            result = original(*args, **kwargs)
            self._due_ns = start_ns + REST_PER_UNIT_OF_WORK * (now_ns() - start_ns)
            return result

        setattr(owner, name, thinned)
