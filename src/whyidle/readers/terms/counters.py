"""Finds the variables that count a job's updates, and the numbers that they meet."""

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from whyidle.model.terms import Term
from whyidle.model.trial import BlockResult, FrameValues
from whyidle.readers.syntax import argument_of, callee_of, path_of
from whyidle.readers.terms.numbers import Numbers
from whyidle.readers.terms.program import dotted, is_number, parameters_of

Counted = Literal["updates", "batches"]
Count = tuple[list[Term] | None, Counted]  # With no terms, it cannot be changed.
# Trainers hand these to code of the user's that is not running when an update ends.
_TRAINERS_COUNTERS = ("self.global_step", "state.global_step", "self.trainer.global_step")
_COUNTING_ON = ("min", "max", "int", "float")


class Counters:
    def __init__(self, numbers: Numbers, readings: list[BlockResult], passes: int) -> None:
        """A counter is known by having grown in step with the updates between two `readings`."""
        self._numbers, self._passes = numbers, passes
        self._known: dict[tuple[ast.AST | None, str], Counted] = {}
        self.running = [n for frame in readings[-1].frames for n in self.nodes_at(frame)]
        for before, after in itertools.pairwise(readings):
            updates = after.calls_so_far - before.calls_so_far
            kinds: dict[float, Counted] = {updates * passes: "batches", updates: "updates"}
            for earlier, frame in zip(before.frames[::-1], after.frames[::-1], strict=False):
                for name in earlier.numbers.keys() & frame.numbers.keys():
                    kind = kinds.get(frame.numbers[name] - earlier.numbers[name])
                    if kind and (nodes := self.nodes_at(frame)):
                        self._known[self._key(name, nodes[-1])] = kind
        self._known |= {(None, name): "updates" for name in _TRAINERS_COUNTERS}
        last = readings[-1]
        self.has_scheduler = 2 * last.scheduler_steps > last.calls_so_far
        self.scheduled: Counted = "updates"
        if passes > 1 and last.scheduler_steps > 1.5 * last.calls_so_far:
            self.scheduled = "batches"
        self._follow_into_functions()

    def nodes_at(self, frame: FrameValues) -> list[ast.stmt]:
        """Return the statements that a frame is inside, within its function, outermost first."""
        tree = self._numbers.trees.get(frame.file)
        nodes = [
            each
            for each in (ast.walk(tree) if tree else ())
            if isinstance(each, ast.stmt) and each.lineno <= frame.line <= (each.end_lineno or 0)
        ]
        starts = [n for n, each in enumerate(nodes) if isinstance(each, ast.FunctionDef)]
        return nodes[max(starts, default=0) :]

    def _key(self, name: str, node: ast.AST) -> tuple[ast.AST | None, str]:
        return None if "." in name else self._numbers.scope_of(name, node), name

    def _follow_into_functions(self) -> None:
        numbers = self._numbers
        for call in [*numbers.calls] * 2:  # A function may hand its counter on.
            schedule = argument_of(call, "lr_lambda", 1)
            if self.has_scheduler and callee_of(call).endswith("LambdaLR") and schedule:
                for each in numbers.nodes:
                    is_named = isinstance(each, ast.FunctionDef) and each.name == dotted(schedule)
                    is_given = is_named or each in (schedule, *numbers.origins(schedule))
                    if is_given and isinstance(each, ast.FunctionDef | ast.Lambda):
                        self._known[each, "".join(parameters_of(each)[:1])] = self.scheduled
            if not any(map(self.kind, [*call.args, *(each.value for each in call.keywords)])):
                continue
            for function in numbers.functions_called(call):
                names = [each for each in parameters_of(function) if each != "self"]
                for place, name in enumerate(names):
                    if kind := self.kind(argument_of(call, name, place)):
                        self._known[function, name] = kind

    def kind(self, node: ast.AST | None, hops: int = 3) -> Counted | None:
        """Say what an expression counts, if it is a counter give or take a constant."""
        if node is None or not hops:
            return None
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            return self.kind(node.left, hops) or self.kind(node.right, hops)
        if isinstance(node, ast.Call) and callee_of(node) in _COUNTING_ON:
            return next(filter(None, (self.kind(each, hops) for each in node.args)), None)
        if not path_of(node) or self._is_another_loops(node):
            return None
        if known := self._known.get(self._key(dotted(node), node)):
            return known
        origins = self._numbers.origins(node) if isinstance(node, ast.Name) else []
        return self.kind(origins[0], hops - 1) if len(origins) == 1 else None

    def _is_another_loops(self, node: ast.AST) -> bool:
        for outer in self._numbers.around(node):
            loops = [outer] if isinstance(outer, ast.For) else getattr(outer, "generators", [])
            if any(dotted(node) in map(dotted, ast.walk(each.target)) for each in loops):
                return outer not in self.running
        return False

    @functools.cached_property
    def measures(self) -> list[tuple[ast.expr, Counted, ast.expr]]:
        return list(self._measures())

    def _measures(self) -> Iterator[tuple[ast.expr, Counted, ast.expr]]:
        """Yield each number that a counter meets, what that counts, and their expression."""
        for node in self._numbers.nodes:
            sides: list[ast.expr] = []
            if isinstance(node, ast.Compare):
                sides = [node.left, *node.comparators]
            elif isinstance(node, ast.Call) and callee_of(node) in ("min", "max"):
                sides = node.args
            elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
                sides = [node.left, node.right]
            elif isinstance(node, ast.BinOp) and isinstance(
                node.op, ast.Mod | ast.Div | ast.FloorDiv
            ):
                kind = next(filter(None, map(self.kind, self._factors(node.left))), None)
                if kind and not self.kind(node.right):
                    yield node.right, kind, node
            kind = next(filter(None, map(self.kind, sides)), None)
            for side in sides:
                if kind and not self.kind(side):
                    yield side, kind, node  # type: ignore[misc]

    def _is_accumulation(self, node: ast.expr, kind: Counted) -> bool:
        return kind == "batches" and self._numbers.value(node) == self._passes > 1

    def accumulation(self) -> list[Term]:
        """Return what sets the batches in an update, if the loss is divided by that same name."""
        numbers = self._numbers
        given = [node for node, kind, _ in self.measures if self._is_accumulation(node, kind)]
        given += (each.args[0] for each in numbers.calls_of(r"\brange") if len(each.args) == 1)
        named = (n for n in given if path_of(n) and self._is_accumulation(n, "batches"))
        divisors = {*map(dotted, _divisors_in(numbers.nodes))}
        return next((numbers.terms(n) or [] for n in named if dotted(n) in divisors), [])

    def counts(self) -> Iterator[Count]:
        for node, kind, expression in self.measures:
            if not self._is_accumulation(node, kind):
                yield self._numbers.terms(node), kind
                if is_number(node) and isinstance(getattr(expression, "op", None), ast.Mod):
                    yield self._beside_interval(node, expression), kind

    def _beside_interval(self, interval: ast.expr, remainder: ast.expr) -> list[Term]:
        """Return the 99 of `if step % 100 == 99`, and the 100 of a mean that is printed there."""
        numbers, every = self._numbers, self._numbers.value(interval) or 0
        comparison, statement, *_ = numbers.around(remainder)

        def literals(nodes: Iterable[ast.expr], value: float) -> list[Term]:
            return (
                numbers.all_terms(n for n in nodes if is_number(n) and numbers.value(n) == value)
                or []
            )

        lasts = literals(getattr(comparison, "comparators", ()), every - 1)
        within = ast.walk(statement) if isinstance(statement, ast.If) else ()
        return [*(replace(n, offset=1) for n in lasts), *literals(_divisors_in(within), every)]

    def _factors(self, node: ast.expr) -> list[ast.expr]:
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
            return [node]
        factors = [*self._factors(node.left), *self._factors(node.right)]
        named = (each for each in factors if not (is_number(each) or self.kind(each)))
        # Updates times the batch size are samples, which stay as they are.
        return [] if any(self._numbers.follows(self._numbers.terms(n)) for n in named) else factors


def _divisors_in(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    return (n.right for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Div))
