"""Follows a number in the job's source back to the literals and flags that set it."""

import ast
import functools
import math
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from whyidle.model.terms import Span, Term
from whyidle.model.trial import FrameValues
from whyidle.readers.feeding import parsed
from whyidle.readers.syntax import argument_of, callee_of, flag_declared_by, path_of
from whyidle.readers.trainer_options import Arguments

MOST_HOPS = 12
# Stands for a number that changes with the batch size by itself, such as a loader's length.
FOLLOWS = Term(0, flag="")
_FOLLOWING = ("estimated_stepping_batches", "num_training_batches")
_PASSING_ON = re.compile(r"(^|\.)(int|float|round|ceil|floor|min|max)$")
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}
Function = ast.FunctionDef | ast.Lambda


def with_imported(files: Iterable[str]) -> list[str]:
    """Add the modules beside these files that they import, where settings are often kept."""
    found = dict.fromkeys(files)
    for file, tree in [(each, parsed(each)) for each in found]:
        for node in ast.walk(tree) if tree else ():
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module or ""] if isinstance(node, ast.ImportFrom) else names:
                beside = os.path.join(os.path.dirname(file), *name.split(".")) + ".py"
                found |= dict.fromkeys([beside] * os.path.isfile(beside))
    return list(found)


def dotted(node: ast.AST | None) -> str:
    return ".".join(path_of(node))


def is_number(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


class Numbers:
    def __init__(self, files: list[str], frames: list[FrameValues], flags: list[str]) -> None:
        """`frames` hold what the running job's variables were, and `flags` what it was given."""
        self.batch_size: list[Term] = []  # What is divided by these follows the batch size.
        self.trees = {file: tree for file in files if (tree := parsed(file))}
        self.nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]
        self.calls = [each for each in self.nodes if isinstance(each, ast.Call)]
        self._parents = {child: n for n in self.nodes for child in ast.iter_child_nodes(n)}
        self._files = {tree: file for file, tree in self.trees.items()}
        self._frames, self._given_flags = frames, flags
        self._assignments: dict[str, list[tuple[ast.AST, ast.expr]]] = defaultdict(list)
        for statement in self.nodes:
            for target, value in _assignments_in(statement):
                self._assignments[dotted(target)].append((statement, value))
        self._functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        for each in (each for each in self.nodes if isinstance(each, ast.FunctionDef)):
            self._functions[self._called_as(each)].append(each)

    def _called_as(self, function: ast.FunctionDef) -> str:
        is_builder = function.name == "__init__"
        return getattr(self._parents[function], "name", "") if is_builder else function.name

    def calls_of(self, ending: str) -> list[ast.Call]:
        return [each for each in self.calls if re.search(f"({ending})$", callee_of(each))]

    def arguments(self, table: Arguments) -> list[ast.expr]:
        given = (
            argument_of(call, keyword, place)
            for callee, keyword, place in table
            for call in self.calls_of(callee)
        )
        return list(filter(None, given))

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that hold this one, from the nearest out to its module."""
        while (node := self._parents.get(node)) is not None:  # type: ignore[assignment]
            yield node

    def file_of(self, node: ast.AST) -> str:
        return self._files[[node, *self.around(node)][-1]]  # type: ignore[index]

    def scope_of(self, name: str, node: ast.AST) -> ast.AST:
        """Return the function or module that a name belongs to, as seen from this node."""
        *inner, module = [node, *self.around(node)]
        functions = (each for each in inner if isinstance(each, Function))
        return next((each for each in functions if name in _own_names(each)), module)

    def value(self, node: ast.AST | None, hops: int = MOST_HOPS) -> float | None:
        if node is None or not hops:
            return None
        if isinstance(node, ast.Constant):
            return node.value if isinstance(node.value, int | float) else None
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, right = self.value(node.left, hops - 1), self.value(node.right, hops - 1)
            try:
                return _ARITHMETIC[type(node.op)](left, right)  # type: ignore[arg-type]
            except (TypeError, ArithmeticError, ValueError):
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
        frames = [each for each in self._frames if "." in name or is_same_file(each.file, file)]
        return next((each.numbers[name] for each in frames if name in each.numbers), None)

    def loader_length(self, node: ast.AST) -> int | None:
        lengths = (each.loader_lengths.get(dotted(node)) for each in self._frames)
        return next(filter(None, lengths), None)

    def terms(self, node: ast.AST | None, chosen: Collection[Term] = ()) -> list[Term] | None:
        """Return the terms that scale this expression, or None if they cannot all be found.

        Of a product, only one factor is wanted: by preference, one with `chosen` terms.
        """
        return self._terms(node, chosen, MOST_HOPS)

    def all_terms(self, nodes: Iterable[ast.expr]) -> list[Term] | None:
        return _joined([self.terms(each) for each in nodes])

    def follows(self, terms: list[Term] | None) -> bool:
        return any(each == FOLLOWS or each in self.batch_size for each in terms or ())

    def _terms(
        self, node: ast.AST | None, chosen: Collection[Term], hops: int
    ) -> list[Term] | None:
        def of_all(nodes: Iterable[ast.AST]) -> list[Term] | None:
            return _joined([self._terms(each, chosen, hops - 1) for each in nodes])

        if node is None or not hops:
            return None
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return [Term(node.value, self.span_of(node))]
        if isinstance(node, ast.List | ast.Tuple):
            return of_all(node.elts)
        if isinstance(node, ast.IfExp):
            return of_all([node.body, node.orelse])
        if isinstance(node, ast.BinOp):
            return self._of_arithmetic(node, chosen, hops - 1)
        if isinstance(node, ast.Call):
            if callee_of(node) == "len" and node.args:
                return [FOLLOWS] if self.is_loader(node.args[0]) else None
            return of_all(
                node.args if _is_passing_on(node) else self._returns_of(node) or [node.func]
            )
        if path_of(node)[-1:] and path_of(node)[-1] in _FOLLOWING:
            return [FOLLOWS]
        origins = self.origins(node)
        return of_all(origins) if origins else self._flag(node)

    def _of_arithmetic(
        self, node: ast.BinOp, chosen: Collection[Term], hops: int
    ) -> list[Term] | None:
        left, right = (self._terms(each, chosen, hops) for each in (node.left, node.right))
        if isinstance(node.op, ast.Add | ast.Sub):
            return _joined([left, right])
        if isinstance(node.op, ast.Pow):
            return None
        if not isinstance(node.op, ast.Mult):
            return [FOLLOWS] if self.follows(right) else left

        def preference(side: tuple[ast.expr, list[Term] | None]) -> tuple[object, ...]:
            factor, terms = side
            is_chosen = any(each in chosen for each in terms or ())
            is_found = terms is not None and not self.follows(terms)
            value = self.value(factor) or 0
            return is_chosen, is_found, value > 1 or not is_number(factor), value

        _, best = max([(node.left, left), (node.right, right)], key=preference)
        follows = self.follows(left) or self.follows(right)
        return [*(best or ()), FOLLOWS] if follows else best

    def is_loader(self, node: ast.AST) -> bool:
        built = [each for each in (node, *self.origins(node)) if isinstance(each, ast.Call)]
        return bool(self.loader_length(node)) or any(
            callee_of(each).lower().endswith("loader") for each in built
        )

    def functions_called(self, call: ast.Call) -> list[ast.FunctionDef]:
        return self._functions.get(callee_of(call).rpartition(".")[2], [])

    def _returns_of(self, call: ast.Call) -> list[ast.expr]:
        within = (node for each in self.functions_called(call) for node in ast.walk(each))
        return [each.value for each in within if isinstance(each, ast.Return) and each.value]

    def origins(self, node: ast.AST) -> list[ast.expr]:
        """Return the expression that a variable or a setting was given, or those of its callers."""
        path = path_of(node)
        if not path:
            return []
        scope = self.scope_of(path[0], node)
        assigned = self._assigned(
            path, scope if len(path) == 1 else [scope, *self.around(scope)][-1]
        )
        if assigned:
            return assigned if len(assigned) == 1 and assigned[0] is not node else []
        if len(path) == 1 and isinstance(scope, ast.FunctionDef):
            return self._passed(scope, path[0])
        if len(path) > 1 and self._declarations(path[-1]):
            return []
        return self._by_last_name(path, self._held(node))

    def _assigned(self, path: list[str], scope: ast.AST) -> list[ast.expr]:
        """Return all that a scope assigns to a name, or a whole file to an attribute."""
        return [
            value
            for statement, value in self._assignments.get(".".join(path), ())
            if scope in self.around(statement)
            if len(path) > 1 or scope is self._owner(path[0], statement)
        ]

    def _owner(self, name: str, assignment: ast.AST) -> ast.AST:
        parent = self._parents[assignment]
        return parent if isinstance(parent, ast.ClassDef) else self.scope_of(name, assignment)

    def _passed(self, function: ast.FunctionDef, name: str) -> list[ast.expr]:
        names, signature = parameters_of(function), function.args
        if name not in names:
            return []
        defaults = dict(zip(signature.args[::-1], signature.defaults[::-1], strict=False))
        defaults |= dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))  # type: ignore[arg-type]
        default = next((value for each, value in defaults.items() if each.arg == name), None)
        place = names.index(name) - (names[0] == "self")
        callers = self.calls_of(rf"\b{self._called_as(function)}")
        given = [argument_of(n, name, place) or (None if is_open(n) else default) for n in callers]
        return [each for each in given if each] if all(given) else []

    def _by_last_name(self, path: list[str], value: float | None) -> list[ast.expr]:
        """Find a setting such as `config.lr` in a call, a dictionary, a class or another module."""
        name, owners = path[-1], self.nodes
        keywords = [
            given
            for each in owners
            if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call)
            if path[-2:-1] == path_of(each.targets[0])[-1:]
            if (given := argument_of(each.value, name, None))
        ]
        entries = [
            entry
            for each in owners
            if isinstance(each, ast.Dict) and len(path) > 1
            for key, entry in zip(each.keys, each.values, strict=True)
            if getattr(key, "value", None) == name and is_number(entry)
        ]
        scopes = (each for each in owners if isinstance(each, ast.ClassDef | ast.Module))
        constants = [given for each in scopes for given in self._assigned([name], each)]
        builders = (n for n in owners if isinstance(n, ast.FunctionDef) and n.name == "__init__")
        passed = [
            given for each in builders if "hparams" in path for given in self._passed(each, name)
        ]
        found = keywords or passed or entries or constants
        found = [n for n in found if value is None or not is_number(n) or self.value(n) == value]
        return found if len(found) == 1 else []

    def _declarations(self, destination: str) -> list[tuple[ast.Call, list[str]]]:
        declared = ((call, flag_declared_by(call, destination)) for call in self.calls)
        return [(call, spellings) for call, spellings in declared if spellings]

    def _flag(self, node: ast.AST) -> list[Term] | None:
        declared = self._declarations(path_of(node)[-1]) if path_of(node) else []
        if not declared:
            return None
        call, spellings = declared[0]
        default = argument_of(call, "default", 1 if "DEFINE" in callee_of(call) else None)
        is_given = any(n.startswith(given) for n in spellings for given in self._given_flags)
        value, usual = self._held(node), self.value(default) if is_number(default) else None
        if not is_given and usual is not None and value in (None, usual):
            return [Term(usual, self.span_of(default), spellings[0])]  # type: ignore[arg-type]
        return None if value is None else [Term(value, None, spellings[0])]

    def span_of(self, node: ast.expr) -> Span:
        return Span(self.file_of(node), node.lineno, node.col_offset, node.end_col_offset or 0)

    def new_argument(self, call: ast.Call, keyword: str, value: float) -> list[Term] | None:
        """Return a term for an argument that a call leaves at its default, which is `value`."""
        if is_open(call):
            return None
        given = [
            (n.end_lineno or 0, n.end_col_offset or 0)
            for n in (*call.args, *(k.value for k in call.keywords))
        ]
        line, column = max(given, default=(call.end_lineno or 0, (call.end_col_offset or 0) - 1))
        return [Term(value, Span(self.file_of(call), line, column, column, keyword))]


def _joined(parts: list[list[Term] | None]) -> list[Term] | None:
    return None if None in parts else [term for part in parts for term in part or ()]


def _assignments_in(statement: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(statement, ast.AnnAssign) and statement.value:
        yield statement.target, statement.value
    elif isinstance(statement, ast.AugAssign):  # Twice, so that it never passes for the only one.
        yield from [(statement.target, statement.value)] * 2
    elif isinstance(statement, ast.Assign):
        for target in statement.targets:
            if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                yield from zip(target.elts, statement.value.elts, strict=False)
            else:
                yield target, statement.value


@functools.lru_cache(maxsize=4096)
def _own_names(function: Function) -> set[str]:
    within = list(ast.walk(function))
    stored = {n.id for n in within if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    shared = (each.names for each in within if isinstance(each, ast.Global | ast.Nonlocal))
    return {*parameters_of(function), *stored}.difference(*shared)


def is_open(call: ast.Call) -> bool:
    """Whether a call may be given arguments that its source does not show."""
    is_spread = any(isinstance(each, ast.Starred) for each in call.args)
    return is_spread or any(each.arg is None for each in call.keywords)


def is_same_file(as_run: str, absolute: str) -> bool:
    return as_run == absolute or absolute.endswith("/" + as_run.lstrip("./"))


def parameters_of(function: Function) -> list[str]:
    signature = function.args
    return [each.arg for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)]


def _is_passing_on(call: ast.Call) -> bool:
    return bool(_PASSING_ON.search(callee_of(call)))
