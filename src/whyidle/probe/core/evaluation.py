"""The evaluation in progress, which only the return to training shows to be over."""

from .spans import Spans


class Evaluation:
    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self.reset()

    def reset(self) -> None:
        self.is_open = False
        self._start = self._end = (0, 0)  # A time, and how much had been claimed by then.
        self._stack = 0

    def begin(self, start_ns: int, claimed_ns: int, stack: int) -> None:
        if not self.is_open:
            self.is_open = True
            self._spans.announce_pause()
            self._start = self._end = (start_ns, claimed_ns)
            self._stack = stack

    def extend(self, end_ns: int) -> None:
        self._spans.activity += 1
        if end_ns > self._end[0]:
            self._end = (end_ns, self._spans.claimed_ns)

    def close(self, device_done_ns: int = 0) -> None:
        if self.is_open:
            self.is_open = False
            (start_ns, claimed_before), (end_ns, claimed_after) = self._start, self._end
            end_ns = max(end_ns, device_done_ns)
            own_ns = end_ns - start_ns - (claimed_after - claimed_before)
            if own_ns > 0:
                self._spans.claim("evaluation", start_ns, end_ns, own_ns, self._stack)
