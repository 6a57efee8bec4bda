"""The evaluation in progress, which only the return to training shows to be over."""

from .watch import Watch


class Evaluation:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.open = False
        self._start = self._end = (0, 0)
        self._stack = 0

    def begin(self, start_ns: int, claimed_ns: int, stack: int) -> None:
        if not self.open:
            self.open = True
            self._watch.announce_pause()
            self._start = self._end = (start_ns, claimed_ns)
            self._stack = stack

    def extend(self, end_ns: int) -> None:
        self._watch.activity += 1
        if end_ns > self._end[0]:
            self._end = (end_ns, self._watch.claimed_ns)

    def close(self, device_done_ns: int = 0) -> None:
        if self.open:
            self.open = False
            (start_ns, claimed_before), (end_ns, claimed_after) = self._start, self._end
            end_ns = max(end_ns, device_done_ns)
            own_ns = end_ns - start_ns - (claimed_after - claimed_before)
            if own_ns > 0:
                self._watch.claim("evaluation", start_ns, end_ns, own_ns, self._stack)
