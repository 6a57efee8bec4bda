"""Reads from a job's own loops how long it trains, and whether in epochs, updates or time."""

import ast
import math
import re
from collections.abc import Iterator

from whyidle.model.terms import CountedIn, RunLength
from whyidle.model.trial import TrainingLoader
from whyidle.readers.syntax import callee_of
from whyidle.readers.terms.counters import Count, Counters
from whyidle.readers.terms.numbers import Numbers

_CLOCK = re.compile(r"(^|\.)(time|monotonic|perf_counter|now)$")
_RANGE = re.compile(r"(^|\.)t?range$")
_ENDLESS = re.compile(r"(^|\.)(count|cycle)$")
_WRAPPING = re.compile(r"(^|\.)(enumerate|tqdm|track|zip|islice|iter)$")


class Loops:
    """The loops around a step, which are added from the outermost in."""

    def __init__(
        self, numbers: Numbers, counters: Counters, loader: TrainingLoader | None, passes: int
    ) -> None:
        self.numbers, self.counters, self.passes, self._loader = numbers, counters, passes, loader
        self.epoch_steps = (
            loader.epoch_batches / passes if loader and loader.epoch_batches else None
        )
        self.limits: list[Count] = []
        self._trips: float | None = 1
        self._most_steps = math.inf
        self._has_epochs = self._has_clock = self._is_endless = self._has_hidden_limit = False

    def read(self) -> tuple[RunLength, list[Count]]:
        """Return the run's length, and the counts that set it."""
        loops = [each for each in self.counters.running if isinstance(each, ast.For | ast.While)]
        for loop in loops:
            self._add(loop)
        exits = [test for loop in loops for test in _exits_of(loop, self.numbers)]
        # An exit on any other condition, as for early stopping, can only shorten the run.
        for test in exits:
            self._add_exit(test, loops)
        if self._loader and self._loader.epochs:
            self._add_fit(self._loader)
        counted_in: CountedIn | None = None
        if any(not self.numbers.follows(terms) for terms, _ in self.limits):
            counted_in = "updates"
        elif self._has_hidden_limit:
            counted_in = None
        elif self._has_clock or (self._is_endless and not exits):
            counted_in = "time"
        elif self.limits or (self._has_epochs and not self._is_endless):
            counted_in = "epochs"
        steps = min(self._trips or math.inf, self._most_steps)
        is_known = 1 < steps < math.inf and (self.limits or self._has_epochs or self._is_fitted)
        return RunLength(counted_in, math.ceil(steps) if is_known else None), self.limits

    @property
    def _is_fitted(self) -> bool:
        return bool(self._loader and self._loader.epochs)

    def _add_fit(self, fitted: TrainingLoader) -> None:
        self._repeat(self.epoch_steps and self.epoch_steps * (fitted.epochs or 1))
        if not fitted.fixed_epoch_batches:
            self._has_epochs = True
        elif given := self.numbers.arguments([("fit", "steps_per_epoch", None)]):
            self.limits.append((self.numbers.all_terms(given), "batches"))

    def _repeat(self, trips: float | None) -> None:
        self._trips = trips and self._trips and self._trips * trips

    def _add(self, loop: ast.For | ast.While) -> None:
        if isinstance(loop, ast.While):
            self._is_endless |= not self._bounds_epochs(loop.test)
            self._repeat(None)
            return
        sources = list(self._iterated(loop.iter))
        kind = next(filter(None, map(self.counters.kind, ast.walk(loop.target))), None)
        has_loader = any(map(self.numbers.is_loader, sources))
        trips = [self.epoch_steps] * has_loader
        self._has_epochs |= has_loader
        for call in (each for each in sources if isinstance(each, ast.Call)):
            self._is_endless |= bool(_ENDLESS.search(callee_of(call))) and len(sources) == 1
            is_slice = callee_of(call).endswith("islice")
            if not (call.args and (_RANGE.search(callee_of(call)) or is_slice)):
                continue
            bounds = call.args[is_slice:]
            first, last, stride = (*[None] * (len(bounds) == 1), *bounds, None, None)[:3]
            if stride is not None and self.numbers.follows(self.numbers.terms(stride)):
                self._has_epochs, trips = True, [self.epoch_steps]  # It slices batches by hand.
                continue
            count = self.numbers.value(last)
            count = count and count - (self.numbers.value(first) or 0)
            if last is not None and (counted := kind or ("batches" if is_slice else None)):
                self.limits.append((self.numbers.terms(last), counted))
                count = count and count / (self.passes if counted == "batches" else 1)
            trips.append(count if stride is None else None)
        self._repeat(min(filter(None, trips), default=None))

    def _bounds_epochs(self, test: ast.expr) -> bool:
        """Whether a `while` compares something that is no counter of updates with a number."""
        if not isinstance(test, ast.Compare):
            return False
        sides = [test.left, *test.comparators]
        values = list(map(self.numbers.value, sides))
        return None not in values and not any(map(self.counters.kind, sides))

    def _iterated(self, node: ast.expr, hops: int = 4) -> Iterator[ast.expr]:
        """Yield what a loop takes its items from, through progress bars and the like."""
        origins = [] if self.numbers.loader_length(node) else self.numbers.origins(node)
        if hops and len(origins) == 1:
            yield from self._iterated(origins[0], hops - 1)
        elif isinstance(node, ast.Call) and _WRAPPING.search(callee_of(node)):
            yield from [node] * callee_of(node).endswith("islice")
            for each in node.args if callee_of(node) == "zip" else node.args[:1]:
                yield from self._iterated(each, hops)
        else:
            yield node

    def _add_exit(self, test: ast.expr, loops: list[ast.For | ast.While]) -> None:
        origins = (origin for each in ast.walk(test) for origin in self.numbers.origins(each))
        within = [node for each in (test, *origins) for node in ast.walk(each)]
        calls = (each for each in within if isinstance(each, ast.Call))
        self._has_clock |= any(_CLOCK.search(callee_of(each)) for each in calls)
        met = [each for each in self.counters.measures if each[2] in within]
        self._has_hidden_limit |= not met and any(map(self.counters.kind, within))
        for limit, kind, expression in met:
            if not isinstance(expression, ast.Compare):
                continue
            if (count := self.numbers.value(limit)) is not None and count <= 1:
                continue  # Such a value means that there is no limit.
            self.limits.append((self.numbers.terms(limit), kind))
            steps = (count or math.inf) / (self.passes if kind == "batches" else 1)
            names = {each.id for each in ast.walk(expression) if isinstance(each, ast.Name)}
            targets = (
                n for each in loops[1:] if isinstance(each, ast.For) for n in ast.walk(each.target)
            )
            if not names & {getattr(each, "id", None) for each in targets}:
                self._most_steps = min(self._most_steps, steps)
            elif self._trips and self.epoch_steps:  # It cuts each epoch short.
                self._trips *= min(steps / self.epoch_steps, 1)


def _exits_of(loop: ast.For | ast.While, numbers: Numbers) -> Iterator[ast.expr]:
    """Yield the conditions under which this loop ends early."""
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        yield loop.test
    for node in ast.walk(loop):
        is_exit = isinstance(node, ast.Call) and callee_of(node).endswith("exit")
        if not (is_exit or isinstance(node, ast.Break | ast.Return)):
            continue
        outer = list(numbers.around(node))
        nearest = next(n for n in outer if isinstance(n, ast.For | ast.While | ast.FunctionDef))
        if nearest is loop:
            yield from (n.test for n in outer[: outer.index(loop)] if isinstance(n, ast.If))
