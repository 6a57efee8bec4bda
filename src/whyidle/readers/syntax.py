"""Small questions about the nodes of a syntax tree."""

import ast
import re

_DECLARES_FLAG = re.compile(r"(add_argument|option|DEFINE_integer|DEFINE_float)$")


def callee_of(call: ast.Call) -> str:
    return ".".join(path_of(call.func)) or getattr(call.func, "attr", "")


def argument_of(call: ast.Call, keyword: str, place: int | None) -> ast.expr | None:
    if place is not None and 0 <= place < len(call.args):
        return call.args[place]
    return next((each.value for each in call.keywords if each.arg == keyword), None)


def is_open(call: ast.Call) -> bool:
    """Whether a call may be given arguments that its source does not show."""
    is_spread = any(isinstance(each, ast.Starred) for each in call.args)
    return is_spread or any(each.arg is None for each in call.keywords)


def path_of(node: ast.AST | None) -> list[str]:
    """Return the parts of a name such as `self.cfg["workers"]`, or none for any other node."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute) and (outer := path_of(node.value)):
        return [*outer, node.attr]
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return [*outer, str(node.slice.value)] if (outer := path_of(node.value)) else []
    return []


def flag_declared_by(call: ast.Call, destination: str) -> list[str]:
    """Return a flag's spellings, the long one first, if this call declares one for that setting."""
    texts = [n.value for n in call.args if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    if not (texts and _DECLARES_FLAG.search(callee_of(call))):
        return []
    spellings = [f"--{texts[0]}"] if "DEFINE" in callee_of(call) else texts
    spellings = sorted((n for n in spellings if n[:1] == "-"), key=lambda n: n[:2] != "--")
    usual = "".join(spellings[:1]).lstrip("-").replace("-", "_")
    named = getattr(argument_of(call, "dest", None), "value", usual)
    takes_value = argument_of(call, "action", None) is argument_of(call, "is_flag", None) is None
    return spellings if named == destination and takes_value else []
