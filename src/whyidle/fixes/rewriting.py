"""Changes a call, an assignment or the imports of a source file, and keeps its layout."""

import ast
import copy
import re
from typing import NamedTuple

from whyidle.fixes.entry import HandEdit
from whyidle.readers.feeding import parsed_text
from whyidle.readers.syntax import is_open

Position = tuple[int, int]  # A line and a column.
Splice = tuple[Position, Position, str]


class Rewrite(NamedTuple):
    """Whole lines."""

    line: int
    before: str
    after: str

    def applied_to(self, lines: list[str]) -> list[str]:
        end = self.line + self.before.count("\n")
        return [*lines[: self.line - 1], *self.after.split("\n"), *lines[end:]]


def with_arguments(
    source: str, line: int, callee: str, arguments: list[tuple[str, HandEdit, tuple[str, ...]]]
) -> Rewrite | None:
    """Each has its text, how it is given, and the others that it rules out."""
    call = _find_call(source, line, callee)
    if call is None:
        return None
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    wanted, splices = copy.deepcopy(call), []
    last = max([*call.args, *given.values()], key=_start, default=None)
    spread = [each.value for each in call.keywords if each.arg is None]
    can_override = len(spread) == 1 and not any(isinstance(n, ast.Starred) for n in call.args)
    merged = ast.Dict([None], spread[:1])
    for text, how, clashing in arguments:
        new = ast.parse(text, mode="eval").body
        wanted.keywords = [each for each in wanted.keywords if each.arg not in clashing]
        if how.keyword in given:
            next(each for each in wanted.keywords if each.arg == how.keyword).value = new
            splices.append((_start(given[how.keyword]), _end(given[how.keyword]), text))
        elif (is_open(call) and (clashing or not can_override)) or (
            "batch_sampler" in given and how.keyword == "batch_size"
        ):
            return None
        elif how.position is not None and how.position < len(call.args):
            wanted.args[how.position] = new
            splices.append((_start(call.args[how.position]), _end(call.args[how.position]), text))
        elif spread:  # It may hold this argument, as on a GPU only.
            merged.keys.append(ast.Constant(how.keyword))
            merged.values.append(new)
        else:
            wanted.keywords.append(ast.keyword(how.keyword, new))
            added = f"{_separator(source, call)}{how.keyword}={text}"
            splices.append((_end(last or call), _end(last or call), added))
    if len(merged.keys) > 1:
        next(each for each in wanted.keywords if each.arg is None).value = merged
        splices.append((_start(spread[0]), _end(spread[0]), ast.unparse(merged)))
    # Splicing keeps the layout and comments. Where it goes wrong, the call is written anew.
    for attempt in (splices, [(_start(call), _end(call), ast.unparse(wanted))]):
        rewrite = _spliced(source, attempt)
        result = _find_call("\n".join(rewrite.applied_to(source.split("\n"))), call.lineno, callee)
        if result is not None and ast.dump(result) == ast.dump(wanted):
            return rewrite
    return None


def without_call(source: str, line: int, callee: str) -> Rewrite | None:
    call = _find_call(source, line, callee)
    if not any(isinstance(each, ast.Expr) and each.value is call for each in _nodes(source)):
        return None  # The job uses its result.
    assert call is not None
    return _spliced(source, [(_start(call), _end(call), "pass")])


def with_value(source: str, line: int, text: str) -> Rewrite | None:
    values = [n.value for n in _nodes(source) if isinstance(n, ast.Assign) and n.lineno == line]
    return (
        _spliced(source, [(_start(values[0]), _end(values[0]), text)]) if len(values) == 1 else None
    )


def after_imports(source: str, statements: list[str]) -> Rewrite | None:
    tree = parsed_text(source)
    imports = [n for n in tree.body if isinstance(n, ast.Import | ast.ImportFrom)] if tree else []
    if not imports:
        return None
    known = {
        each.name
        for node in imports
        if isinstance(node, ast.Import)
        for each in node.names
        if not each.asname
    }
    needed = {n[0] for each in statements if (n := re.match(r"\w+(\.feed)?", each))} - known
    line = imports[-1].end_lineno or 0
    before = source.split("\n")[line - 1]
    return Rewrite(line, before, "\n".join([before, *(f"import {n}" for n in needed), *statements]))


def _separator(source: str, call: ast.Call) -> str:
    """A call that has a line for each argument gets a new line."""
    text = ast.get_source_segment(source, call) or ""
    last_line = re.search(r"(\r?\n[ \t]+)[^\s#][^\n#]*,\s*\n\s*\)$", text)
    return f",{last_line[1]}" if last_line else ", "


def _start(node: ast.expr) -> Position:
    return node.lineno, node.col_offset


def _end(node: ast.expr) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _spliced(source: str, splices: list[Splice]) -> Rewrite:
    first, final = min(each[0][0] for each in splices), max(each[1][0] for each in splices)
    lines = source.encode().split(b"\n")  # Columns count bytes of UTF-8.
    text = before = b"\n".join(lines[first - 1 : final])

    def offset(line: int, column: int) -> int:
        return sum(len(each) + 1 for each in lines[first - 1 : line - 1]) + column

    for start, end, replacement in sorted(splices, key=lambda each: each[0])[::-1]:
        text = text[: offset(*start)] + replacement.encode() + text[offset(*end) :]
    return Rewrite(first, before.decode(), text.decode())


def _nodes(source: str) -> list[ast.AST]:
    tree = parsed_text(source)
    return list(ast.walk(tree)) if tree else []


def _find_call(source: str, line: int, callee: str) -> ast.Call | None:
    calls = [
        node
        for node in _nodes(source)
        if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0)
        if re.search(f"({callee})$", ast.unparse(node.func))
    ]
    return calls[0] if len(calls) == 1 else None
