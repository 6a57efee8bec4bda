"""The change to the user's source that would do what the winning fixes did."""

import ast
import copy
import linecache
import re
from collections import defaultdict

from whyidle.fixes import FIXES
from whyidle.fixes.entry import HandEdit
from whyidle.model.plan import Setup
from whyidle.model.recording import Settings
from whyidle.model.report import Place
from whyidle.model.tuning import Edit

Position = tuple[int, int]  # A line and a column.
Changes = dict[str, tuple[str, HandEdit]]  # By fix: its value, and how that is written.
_PYTHON = {"true": "True", "false": "False", "bf16": "bfloat16", "fp16": "float16"}


def edits_for(
    setup: Setup, changed_flags: list[str], places: dict[str, list[Place]], settings: Settings
) -> list[Edit]:
    together: dict[tuple[str, int, str], Changes] = defaultdict(dict)
    for name, value in setup.fixes.items():
        edits = FIXES[name].edits
        # The most particular one: of the input library, of the trainer, or of the framework.
        owners = [
            each for each in (settings.input_kind, *settings.trainers, *edits) if each in edits
        ]
        how, place = edits[owners[0] or ""], next(iter(places.get(name, [])), None)
        line = (place.file, place.line) if place else ("", 0)
        together[(*line, how.callee or name)][name] = (value, how)
    return [Edit([label], f"Put {label} in the command.") for label in changed_flags] + [
        _edit(changes, places.get(next(iter(changes)), [])) for changes in together.values()
    ]


def _advice(value: str, how: HandEdit) -> str:
    text = how.advice if isinstance(how.advice, str) else how.advice.get(value)
    return (text or f"Pass {how.keyword}={{value}}.").replace("{value}", _PYTHON.get(value, value))


def _edit(changes: Changes, places: list[Place]) -> Edit:
    labels = [f"{name}={value}" for name, (value, _) in changes.items()]
    edit = Edit(labels, " ".join(_advice(*each) for each in changes.values()))
    if not places:
        return edit
    own, callee = places[-1], next(iter(changes.values()))[1].callee
    if "*args" in (places[0].code or ""):
        places = [own]  # A trainer's wrapper, which only hands the user's arguments on.
    edit.file, edit.line, edit.before = own.file, own.line, own.code
    if "-packages" in places[0].file:
        library = places[0].file.rpartition("-packages/")[2]
        edit.advice += f" A library does this, at {library}:{places[0].line}; use its own option."
    elif callee:
        _rewrite_call(edit, own, callee, changes)
    return edit


def _rewrite_call(edit: Edit, place: Place, callee: str, changes: Changes) -> None:
    source = "".join(linecache.getlines(place.file))
    call = _find_call(source, place.line, callee)
    if call is None or not (call.args or call.keywords):
        return
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    # Behind these, an argument may be given already.
    if None in given or any(isinstance(each, ast.Starred) for each in call.args):
        return
    if "batch_sampler" in given and "batch_size" in changes:
        return
    wanted, splices = copy.deepcopy(call), []
    last = max([*call.args, *given.values()], key=_start)
    for value, how in changes.values():
        text = _PYTHON.get(value, value)
        new, clashing = ast.parse(text, mode="eval").body, how.clashes.get(value, ())
        wanted.keywords = [each for each in wanted.keywords if each.arg not in clashing]
        if how.position is not None and how.position < len(call.args):
            wanted.args[how.position] = new
            splices.append((_start(call.args[how.position]), _end(call.args[how.position]), text))
        elif how.keyword in given:
            next(each for each in wanted.keywords if each.arg == how.keyword).value = new
            splices.append((_start(given[how.keyword]), _end(given[how.keyword]), text))
        else:
            wanted.keywords.append(ast.keyword(how.keyword, new))
            splices.append((_end(last), _end(last), f", {how.keyword}={text}"))
    # Splicing keeps the layout and comments. Where it goes wrong, the call is written anew.
    for attempt in (splices, [(_start(call), _end(call), ast.unparse(wanted))]):
        line, before, after, whole = _spliced(source, attempt)
        result = _find_call(whole, call.lineno, callee)
        if result is not None and ast.dump(result) == ast.dump(wanted):
            edit.line, edit.before, edit.after = line, before.strip(), after.strip()
            return


def _start(node: ast.expr) -> Position:
    return node.lineno, node.col_offset


def _end(node: ast.expr) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _spliced(
    source: str, splices: list[tuple[Position, Position, str]]
) -> tuple[int, str, str, str]:
    """The first line that changes, those lines before and after, and the whole new source."""
    first, final = min(each[0][0] for each in splices), max(each[1][0] for each in splices)
    lines = source.encode().split(b"\n")  # Columns count bytes of UTF-8.
    text = before = b"\n".join(lines[first - 1 : final])

    def offset(line: int, column: int) -> int:
        return sum(len(each) + 1 for each in lines[first - 1 : line - 1]) + column

    for start, end, replacement in sorted(splices, key=lambda each: each[0])[::-1]:
        text = text[: offset(*start)] + replacement.encode() + text[offset(*end) :]
    whole = b"\n".join([*lines[: first - 1], text, *lines[final:]])
    return first, before.decode(), text.decode(), whole.decode()


def _find_call(source: str, line: int, callee: str) -> ast.Call | None:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The job's Python may be newer than ours.
        return None
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0)
        if re.search(f"({callee})$", ast.unparse(node.func))
    ]
    return calls[0] if len(calls) == 1 else None
