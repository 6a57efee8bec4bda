"""The change to the user's source or command that would do what the winning fixes did."""

import linecache
import re
from collections import defaultdict
from dataclasses import dataclass

from whyidle.fixes import FIXES, rewriting
from whyidle.fixes.entry import HandEdit
from whyidle.fixes.patch import Rewrites, patch_of
from whyidle.fixes.recipe import PARTS, Recipe
from whyidle.fixes.rewriting import Rewrite
from whyidle.model.control import FORK_ADVICE, FORK_STATEMENT, Control
from whyidle.model.plan import Setup
from whyidle.model.recording import Run
from whyidle.model.report import Place
from whyidle.model.terms import JobTerms
from whyidle.model.tuning import Edit

_PYTHON = {"true": "True", "false": "False", "bf16": "bfloat16", "fp16": "float16"}


@dataclass
class Change:
    name: str
    value: str
    how: HandEdit
    advice: str
    file: str = ""
    line: int = 0
    code: str | None = None
    is_variable: bool = False

    @property
    def text(self) -> str:
        return self.how.literal or _PYTHON.get(self.value, self.value)


def edits_for(
    setup: Setup,
    changed_flags: list[str],
    places: dict[str, list[Place]],
    run: Run,
    script: str,
    terms: JobTerms,
) -> tuple[list[Edit], str | None]:
    """Return the edits, and a patch if any can be one. `script` is the user's outermost file."""
    recipe = Recipe(setup, terms)
    together: dict[tuple[object, ...], list[Change]] = defaultdict(list)
    changes = [
        _change(name, value, places.get(name, []), run)
        for name, value in setup.fixes.items()
        if name not in recipe.names
    ]
    workers = setup.fixes.get("workers", "0")
    own, other = (run.controls.get(each) for each in ("workers", "evaluation_workers"))
    if (
        other
        and other != own
        and run.validation_loader
        and run.validation_loader.workers < int(workers)
    ):
        changes.append(_by_control("workers", workers, other, "That loader is for validation."))
    if workers != "0" and any(each.needs_fork for each in run.loaders):
        changes.append(Change("workers", workers, HandEdit(statement=FORK_STATEMENT), FORK_ADVICE))
    for change in changes:
        if change.how.statement and not (change.file and change.how.callee):
            change.file, change.line, change.code = script, 0, None
        is_statement = change.how.statement and not change.line
        together[
            change.file, change.line, "" if is_statement else change.how.callee or change.name
        ].append(change)
    edits = [Edit([label], f"Put {label} in the command.") for label in changed_flags]
    numbers = recipe.line_edits()
    edits += recipe.flag_edits() + [edit for edit, _ in numbers if not recipe.is_whole_in_flags]
    is_whole = recipe.is_whole_in_source and not (changed_flags and setup.update_ratio != 1)
    is_halved = not is_whole and bool(recipe.values or "lr_scale" in setup.fixes)
    numbers = numbers if is_whole else []
    rewrites = []
    for first, *others in together.values():
        labels = [f"{each.name}={each.value}" for each in (first, *others)]
        edit = Edit(labels, " ".join(each.advice for each in (first, *others)))
        if first.line:
            edit.file, edit.line, edit.before = first.file, first.line, first.code
        if first.file and (rewrite := _rewrite([first, *others], numbers)):
            edit.file, edit.line = first.file, rewrite.line
            edit.before, edit.after = rewrite.before.strip(), rewrite.after.strip()
            if not (is_halved and any(each.name in PARTS for each in (first, *others))):
                rewrites.append((edit, rewrite))
        edits.append(edit)
    patch = patch_of(edits, numbers, rewrites)
    if any(FORK_ADVICE in each.advice and not each.in_patch for each in edits):
        # Workers without it could end the job.
        for each in edits:
            each.in_patch = False
        patch = patch_of(
            edits, numbers, [n for n in rewrites if f"workers={workers}" not in n[0].fixes]
        )
    return edits, patch


def _change(name: str, value: str, places: list[Place], run: Run) -> Change:
    known, settings = FIXES[name].edits, run.settings
    # The most particular one: of the input library, of the trainer, or of the framework.
    how = known[
        next(n for n in (settings.input_kind, *settings.trainers, *known) if n in known) or ""
    ]
    text = how.advice if isinstance(how.advice, str) else how.advice.get(value)
    advice = (text or f"Pass {how.keyword}={{value}}.").replace(
        "{value}", _PYTHON.get(value, value)
    )
    control = run.controls.get(f"{name}={value}") or run.controls.get(name)
    caveat = how.caveat if value != "0" else ""
    is_own_line = how.literal and len(places) == 1
    if (
        control
        and not is_own_line
        and (control.name, control.callee[-6:]) != (how.keyword, "Loader")
    ):
        return _by_control(name, value, control, caveat)
    if how.statement.startswith("whyidle.") and not settings.has_whyidle:
        how, caveat = HandEdit(), "First install whyidle in the job's environment."
    change = Change(name, value, how, f"{advice} {caveat}".strip())
    if places:
        change.file, change.line, change.code = places[-1].file, places[-1].line, places[-1].code
        if "-packages" in places[0].file and not control:
            library = places[0].file.rpartition("-packages/")[2]
            change.advice += f" {library}:{places[0].line} sets this; see which option it reads."
            change.how = HandEdit(statement=how.statement)
    if value == "freeze":
        change.how = HandEdit()
    return change


def _by_control(name: str, value: str, control: Control, caveat: str) -> Change:
    how = HandEdit(
        callee=re.escape(control.callee), keyword=control.name, literal=control.text(value)
    )
    advice = " ".join(filter(None, [f"Set {control.phrase(value)}.", control.caveat, caveat]))
    code = linecache.getline(control.file, control.line).strip() or None
    return Change(
        name, value, how, advice, control.file, control.line, code, control.form == "variable"
    )


def _rewrite(changes: list[Change], earlier: Rewrites) -> Rewrite | None:
    """Return the change to the source, as that is after the `earlier` ones, which move no line."""
    first = changes[0]
    lines = "".join(linecache.getlines(first.file)).split("\n")
    for rewrite in (each for edit, each in earlier if edit.file == first.file):
        lines = rewrite.applied_to(lines)
    source, how = "\n".join(lines), first.how
    if not first.line:
        statements = [each.how.statement.replace("{value}", each.text) for each in changes]
        return rewriting.after_imports(source, statements)
    if first.is_variable:
        return rewriting.with_value(source, first.line, first.text)
    if how.removes_call:
        return rewriting.without_call(source, first.line, how.callee)
    arguments = [(each.text, each.how, each.how.clashes.get(each.value, ())) for each in changes]
    return (
        rewriting.with_arguments(source, first.line, how.callee, arguments) if how.callee else None
    )
