"""The user's source files, indexed to tell where a variable or a setting gets its value."""

import ast
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from whyidle.readers.feeding import parsed, parsed_text
from whyidle.readers.syntax import argument_of, callee_of, flag_declared_by, is_open, path_of
from whyidle.readers.trainer_options import Arguments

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


def parameters_of(function: Function) -> list[str]:
    signature = function.args
    return [each.arg for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)]


class Program:
    def __init__(self, files: list[str], edited: dict[str, str]) -> None:
        """`edited` has the texts that a job runs in place of some files, by their real paths."""
        texts = {file: edited.get(os.path.realpath(file)) for file in files}
        trees = {file: parsed_text(text) if text else parsed(file) for file, text in texts.items()}
        self.trees = {file: tree for file, tree in trees.items() if tree}
        self.nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]
        self.calls = [each for each in self.nodes if isinstance(each, ast.Call)]
        self._callees = {call: callee_of(call) for call in self.calls}
        self._parents = {child: n for n in self.nodes for child in ast.iter_child_nodes(n)}
        self._files: dict[ast.AST, str] = {tree: file for file, tree in self.trees.items()}
        # Each of these is by a name, or by its last part.
        self._assignments: dict[str, list[tuple[ast.AST, ast.expr]]] = defaultdict(list)
        self._functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        self._callers: dict[str, list[ast.Call]] = defaultdict(list)
        self._entries: dict[object, list[ast.expr]] = defaultdict(list)
        self._origins: dict[ast.AST, list[ast.expr]] = {}
        for node in self.nodes:
            self._index(node)
        self._flags = self.calls_of("add_argument|option|DEFINE_integer|DEFINE_float")

    def _index(self, node: ast.AST) -> None:
        for target, value in _assignments_in(node):
            self._assignments[dotted(target)].append((node, value))
        if isinstance(node, ast.FunctionDef):
            self._functions[self._called_as(node)].append(node)
        elif isinstance(node, ast.Call):
            self._callers[callee_of(node).rpartition(".")[2]].append(node)
        elif isinstance(node, ast.Dict):
            for key, entry in zip(node.keys, node.values, strict=True):
                self._entries[getattr(key, "value", None)] += [entry] * is_number(entry)

    def _called_as(self, function: ast.FunctionDef) -> str:
        is_builder = function.name == "__init__"
        return getattr(self._parents[function], "name", "") if is_builder else function.name

    def calls_of(self, ending: str) -> list[ast.Call]:
        pattern = re.compile(f"({ending})$")
        return [call for call, callee in self._callees.items() if pattern.search(callee)]

    def arguments(self, table: Arguments) -> list[ast.expr]:
        calls = ((call, keyword, place) for n, keyword, place in table for call in self.calls_of(n))
        return [given for each in calls if (given := argument_of(*each))]

    def functions_called(self, call: ast.Call) -> list[ast.FunctionDef]:
        return self._functions.get(callee_of(call).rpartition(".")[2], [])

    def flag_for(self, destination: str) -> tuple[ast.Call, list[str]] | None:
        """Return the call that declares a flag for this setting, and the flag's spellings."""
        declared = ((call, flag_declared_by(call, destination)) for call in self._flags)
        return next((each for each in declared if each[1]), None)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that hold this one, from the nearest out to its module."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def _module_of(self, node: ast.AST) -> ast.AST:
        return [node, *self.around(node)][-1]

    def file_of(self, node: ast.AST) -> str:
        return self._files[self._module_of(node)]

    def scope_of(self, name: str, node: ast.AST) -> ast.AST:
        """Return the function or module that a name belongs to, as seen from this node."""
        *inner, module = [node, *self.around(node)]
        functions = (each for each in inner if isinstance(each, Function))
        return next((each for each in functions if name in _own_names(each)), module)

    def origins(self, node: ast.AST) -> list[ast.expr]:
        """Return the expression that a variable or a setting was given, or those of its callers."""
        if node not in self._origins:
            path = path_of(node)
            found = self._of_attribute(path, node) if path[1:] else self._of_name(path, node)
            self._origins[node] = [each for each in found if each is not node]
        return self._origins[node]

    def _of_name(self, path: list[str], node: ast.AST) -> list[ast.expr]:
        if not path:
            return []
        name, scope = path[0], self.scope_of(path[0], node)
        owned = [(self._owner(name, n), value) for n, value in self._assignments.get(name, ())]
        if own := [value for owner, value in owned if owner is scope]:
            return _only(own)
        if isinstance(scope, ast.FunctionDef):
            return self._passed(scope, name)
        imported = [value for owner, value in owned if isinstance(owner, ast.Module)]
        return _only(imported) if isinstance(scope, ast.Module) else []

    def _owner(self, name: str, assignment: ast.AST) -> ast.AST:
        parent = self._parents[assignment]
        return parent if isinstance(parent, ast.ClassDef) else self.scope_of(name, assignment)

    def _of_attribute(self, path: list[str], node: ast.AST) -> list[ast.expr]:
        """Find a setting such as `config.lr`: in a call, a dictionary, a class or a module."""
        name, module, assigned = path[-1], self._module_of(node), self._assignments
        if own := [v for n, v in assigned.get(".".join(path), ()) if self._module_of(n) is module]:
            return _only(own)
        if self.flag_for(name):
            return []
        built = (value for _, value in assigned.get(path[-2], ()) if isinstance(value, ast.Call))
        keywords = [given for call in built if (given := argument_of(call, name, None))]
        builders = (n for some in self._functions.values() for n in some if n.name == "__init__")
        passed = (
            [n for each in builders for n in self._passed(each, name)] if "hparams" in path else []
        )
        constants = [
            value
            for statement, value in assigned.get(name, ())
            if isinstance(self._owner(name, statement), ast.ClassDef | ast.Module)
        ]
        return _only(keywords or passed or self._entries.get(name) or constants)

    def _passed(self, function: ast.FunctionDef, name: str) -> list[ast.expr]:
        names, signature = parameters_of(function), function.args
        if name not in names:
            return []
        defaults = [
            *zip(
                [*signature.posonlyargs, *signature.args][::-1],
                signature.defaults[::-1],
                strict=False,
            ),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        default = next((value for each, value in defaults if each.arg == name), None)
        place = names.index(name) - (names[0] == "self")
        callers = self._callers.get(self._called_as(function), ())
        given = [argument_of(n, name, place) or (None if is_open(n) else default) for n in callers]
        return [each for each in given if each] if all(given) else []


def _only(found: list[ast.expr]) -> list[ast.expr]:
    return found if len(found) == 1 else []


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
