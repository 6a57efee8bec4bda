"""Follows a number in the job's source back to the literals and flags that set it."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable

from whyidle.model.terms import Span, Term
from whyidle.model.trial import BlockResult
from whyidle.readers.syntax import argument_of, callee_of, is_open, path_of
from whyidle.readers.terms.program import Program, dotted, is_number

MOST_HOPS = 12
MOST_PARTS = 8  # Of a list, or of a function's callers. More of them are data, and no setting.
# Stands for a number that changes with the batch size by itself, such as a loader's length.
FOLLOWS = Term(0, flag="")
_FOLLOWING = (["estimated_stepping_batches"], ["num_training_batches"])
_PASSING_ON = re.compile(r"(^|\.)(int|float|round|ceil|floor|min|max)$")
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}


class Numbers(Program):
    def __init__(self, files: list[str], edited: dict[str, str], reading: BlockResult) -> None:
        """`reading` holds what the running job's variables were, and the flags that it got."""
        super().__init__(files, edited)
        self.batch_size: list[Term] = []  # What is divided by these follows the batch size.
        self._frames = reading.frames
        self._given_flags = [each for each in reading.given_flags if each.strip("-")]

    def value(self, node: ast.AST | None, hops: int = MOST_HOPS) -> float | None:
        if node is None or not hops:
            return None
        if isinstance(node, ast.Constant):
            is_finite = isinstance(node.value, int | float) and abs(node.value) < 2**63
            return node.value if is_finite else None  # type: ignore[return-value]
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, right = self.value(node.left, hops - 1), self.value(node.right, hops - 1)
            try:
                return (
                    None
                    if left is None or right is None
                    else _ARITHMETIC[type(node.op)](left, right)
                )
            except (ArithmeticError, ValueError):
                return None
        if isinstance(node, ast.Call) and len(node.args) == 1:
            if callee_of(node) == "len":
                return self.loader_length(node.args[0])
            return self.value(node.args[0], hops - 1) if _is_passing_on(node) else None
        if (known := self._held(node)) is not None:
            return known
        origins = self.origins(node)
        return self.value(origins[0], hops - 1) if len(origins) == 1 else None

    def _held(self, node: ast.AST) -> float | None:
        """Return what the running job held under this name. A flag's may be in any frame."""
        name, file = dotted(node), self.file_of(node)
        frames = [each for each in self._frames if "." in name or each.file == file]
        return next((each.numbers[name] for each in frames if name in each.numbers), None)

    def loader_length(self, node: ast.AST) -> int | None:
        lengths = (each.loader_lengths.get(dotted(node)) for each in self._frames)
        return next(filter(None, lengths), None)

    def is_loader(self, node: ast.AST) -> bool:
        built = (each for each in (node, *self.origins(node)) if isinstance(each, ast.Call))
        is_built = any(callee_of(each).lower().endswith("loader") for each in built)
        return is_built or bool(self.loader_length(node))

    def follows(self, terms: list[Term] | None) -> bool:
        return any(each == FOLLOWS or each in self.batch_size for each in terms or ())

    def all_terms(
        self, nodes: Iterable[ast.expr], chosen: Collection[Term] = (), hops: int = MOST_HOPS
    ) -> list[Term] | None:
        found = []
        for count, node in enumerate(nodes):
            terms = self.terms(node, chosen, hops) if count < MOST_PARTS else None
            if terms is None:
                return None
            found += terms
        return found

    def terms(
        self, node: ast.AST | None, chosen: Collection[Term] = (), hops: int = MOST_HOPS
    ) -> list[Term] | None:
        """Return the terms that scale this expression, or None if they cannot all be found.

        Of a product, only one factor is wanted: by preference, one with `chosen` terms.
        """
        if node is None or not hops:
            return None
        if isinstance(node, ast.Constant):
            value = self.value(node) if is_number(node) else None
            return None if value is None else [Term(value, self._span_of(node))]
        if isinstance(node, ast.BinOp):
            return self._of_arithmetic(node, chosen, hops - 1)
        if isinstance(node, ast.Call) and callee_of(node) == "len" and node.args:
            return [FOLLOWS] if self.is_loader(node.args[0]) else None
        if path_of(node)[-1:] in _FOLLOWING:
            return [FOLLOWS]
        parts = self._parts_of(node)
        return self.all_terms(parts, chosen, hops - 1) if parts else self._flag(node)

    def _parts_of(self, node: ast.AST) -> list[ast.expr]:
        if isinstance(node, ast.List | ast.Tuple):
            return node.elts
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.Call):
            within = (n for each in self.functions_called(node) for n in ast.walk(each))
            returned = (n.value for n in within if isinstance(n, ast.Return) and n.value)
            return node.args if _is_passing_on(node) else list(returned)
        origins, held = self.origins(node), self._held(node)
        # Something else has changed a setting that does not hold its literal.
        is_stale = (
            len(origins) == 1
            and is_number(origins[0])
            and held not in (None, self.value(origins[0]))
        )
        return [] if is_stale else origins

    def _of_arithmetic(
        self, node: ast.BinOp, chosen: Collection[Term], hops: int
    ) -> list[Term] | None:
        if isinstance(node.op, ast.Add | ast.Sub):
            return self.all_terms([node.left, node.right], chosen, hops)
        if not isinstance(node.op, ast.Mult | ast.Div | ast.FloorDiv):
            return None
        left, right = (self.terms(each, chosen, hops) for each in (node.left, node.right))
        if not isinstance(node.op, ast.Mult):
            return [FOLLOWS] if self.follows(right) else left

        def preference(side: tuple[ast.expr, list[Term] | None]) -> tuple[bool, bool, bool, float]:
            factor, terms = side
            is_chosen = any(each in chosen for each in terms or ())
            is_found, value = terms is not None and not self.follows(terms), self.value(factor) or 0
            return is_chosen, is_found, value > 1 or not is_number(factor), value

        _, best = max([(node.left, left), (node.right, right)], key=preference)
        return [*(best or ()), FOLLOWS] if self.follows(left) or self.follows(right) else best

    def _flag(self, node: ast.AST) -> list[Term] | None:
        declared = self.flag_for(path_of(node)[-1]) if path_of(node) else None
        if declared is None:
            return None
        call, spellings = declared
        default = argument_of(call, "default", 1 if "DEFINE" in callee_of(call) else None)
        is_given = any(n.startswith(given) for n in spellings for given in self._given_flags)
        value, usual = self._held(node), self.value(default) if is_number(default) else None
        if default and usual is not None and value in (None, usual) and not is_given:
            return [Term(usual, self._span_of(default), spellings[0])]
        return None if value is None else [Term(value, None, spellings[0])]

    def _span_of(self, node: ast.expr) -> Span:
        return Span(self.file_of(node), node.lineno, node.col_offset, node.end_col_offset or 0)

    def new_argument(self, call: ast.Call, keyword: str, value: float) -> list[Term] | None:
        """Return a term for an argument that a call leaves at its default, which is `value`."""
        if is_open(call):
            return None
        line, column = call.end_lineno or 0, (call.end_col_offset or 0) - 1
        # A keyword's end includes any brackets around its value, and a position's does not.
        if call.keywords:
            line, column = call.keywords[-1].end_lineno or 0, call.keywords[-1].end_col_offset or 0
        elif call.args and (call.args[-1].end_lineno, call.args[-1].end_col_offset) != (
            line,
            column,
        ):
            return None
        return [Term(value, Span(self.file_of(call), line, column, column, keyword))]


def _is_passing_on(call: ast.Call) -> bool:
    return bool(_PASSING_ON.search(callee_of(call)))
