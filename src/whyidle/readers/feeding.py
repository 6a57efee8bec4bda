"""Finds the lines whose results reach the model, so that input is seen without a DataLoader."""

import ast
import builtins
import linecache
from functools import lru_cache

from whyidle.model.columns import ABSENT
from whyidle.model.stacks import Stacks

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_FILLING_METHODS = {"append", "extend", "insert", "add", "update", "copy_"}


def feeding_stacks(stacks: Stacks, model_calls: set[int], user_code_only: bool) -> list[int]:
    """The stacks that branch off the way to a model call, at a line that builds its arguments."""
    on_the_way = {node for call in model_calls for node in stacks.nodes(call)}
    wanted: set[tuple[int, str, str, int]] = set()
    for node in on_the_way:
        frame = stacks.leaf(node)
        if frame.origin == "user" or (frame.origin == "library" and not user_code_only):
            place = (stacks.node_parent[node], frame.file, frame.function)
            wanted.update((*place, line) for line in feeding_lines(frame.file, frame.line))
    return [
        node
        for node, parent in enumerate(stacks.node_parent)
        if (parent == ABSENT or parent in on_the_way) and node not in on_the_way
        if (parent, (leaf := stacks.leaf(node)).file, leaf.function, leaf.line) in wanted
    ]


def parsed(file: str) -> ast.Module | None:
    return parsed_text("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def parsed_text(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None  # The job's Python may be newer than ours.


def feeding_lines(file: str, call_line: int) -> set[int]:
    """A backward slice, by name, from the arguments of the call on that line."""
    scope: ast.AST | None = parsed(file)
    if scope is None:
        return set()
    for node in ast.walk(scope):
        if isinstance(node, _FUNCTIONS) and call_line in _lines(node):
            scope = node
    statements = [node for node in ast.walk(scope) if isinstance(node, ast.stmt)]
    holding = [node for node in statements if call_line in _lines(node) and node is not scope]
    if not holding:
        return set()
    call = holding[-1]
    needed = _names_read(call)
    lines: set[int] = set()
    for statement in sorted(statements, key=lambda node: -node.lineno):
        if statement.lineno >= call.lineno or isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            continue
        if statement in holding:
            if isinstance(statement, ast.For) and _names(statement.target) & needed:
                lines.update(range(statement.lineno, _lines(statement.iter).stop))
                needed |= _names_read(statement.iter)
        elif any(_names_written(inner) & needed for inner in ast.walk(statement)):
            # The whole of a loop that fills the batch counts, its waits included.
            lines.update(_lines(statement))
            needed |= _names_read(statement)
    # To run the model, as an agent does to act, is not to build its batch.
    model = set(_called(call).values()) - vars(builtins).keys()
    return lines - {line for (line, _), name in _called(scope).items() if name in model}


def _called(node: ast.AST) -> dict[tuple[int, int], str]:
    return {
        (call.lineno, call.col_offset): call.func.id
        for call in ast.walk(node)
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    }


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return {f"self.{node.attr}" if node.value.id == "self" else node.value.id}
    if isinstance(node, ast.Name):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _names(child)}


def _names_read(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Assign | ast.AugAssign):
        node = node.value
    return _names(node) - set(_called(node).values())


def _names_written(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return _names(node.value)
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return _names(node)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _names(node.func.value) if node.func.attr in _FILLING_METHODS else set()
    return set()
