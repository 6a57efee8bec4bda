"""Finds, in source, the loops whose rounds do not depend on each other and so could be batched."""

import ast
import functools
import re

from whyidle.readers.feeding import parsed

COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
# Loops over the parts of a model, or over the training itself.
_NOT_DATA = re.compile(
    r"layer|block|module|child|param|head|expert|branch|stage|scale|level|model|optim|group|weight"
    r"|grad|epoch|step|iter|loader|batches|callback|hook|metric|loss|feature|conv|time|seq_?len"
    r"|\bself\.|\.(items|keys|values)\(|size\(-?[1-9]|shape\[-?[1-9]",
    re.IGNORECASE,
)
_COUNTS_DATA = re.compile(r"len\(|size\(0|shape\[0|batch|\b(bsz?|B|[nN])\b|sample|token|label")


@functools.cache
def batchable_loops(file: str) -> list[range]:
    """The lines of each."""
    tree, loops = parsed(file), []
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.For):
            batchable = _is_over_data(node.iter) and not _carries_state(node)
        elif isinstance(node, COMPREHENSIONS):
            batchable = _is_over_data(node.generators[0].iter)
        else:
            continue
        if batchable:
            loops.append(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return loops


def _is_over_data(iterable: ast.expr) -> bool:
    text = ast.unparse(iterable)
    if _NOT_DATA.search(text) or isinstance(iterable, (ast.Tuple, ast.List)):
        return False
    return not text.startswith("range(") or _COUNTS_DATA.search(text) is not None


def _carries_state(loop: ast.For) -> bool:
    """As `state = cell(x, state)` does: a call takes what an earlier round left."""
    assigned = {name.id for name in _names(loop.target, ast.Store)}
    later = {name.id for each in loop.body for name in _names(each, ast.Store)}
    for statement in loop.body:
        if hasattr(statement, "body"):
            assigned |= {name.id for name in _names(statement, ast.Store)}
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        passed = {
            name.id
            for call in calls
            if not ast.unparse(call.func).endswith(("cat", "stack", "concatenate", "append"))
            for argument in (*call.args, *call.keywords)
            for name in _names(argument, ast.Load)
        }
        if passed & later - assigned:
            return True
        assigned |= {name.id for name in _names(statement, ast.Store)}
    return False


def _names(node: ast.AST, context: type) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]
