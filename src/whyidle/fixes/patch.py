"""Edits as one unified diff, for `git apply` or `patch -p1` in the working folder."""

import difflib
import json
from pathlib import Path

from whyidle.fixes.rewriting import Rewrite
from whyidle.model.tuning import Edit

NO_NEWLINE = "\n\\ No newline at end of file\n"
Rewrites = list[tuple[Edit, Rewrite]]


def patch_of(edits: list[Edit], recipe: Rewrites, others: Rewrites) -> str | None:
    """Mark the edits that the patch holds, and name the rest first. It never halves a recipe."""
    files = dict.fromkeys(edit.file or "" for edit, _ in (*recipe, *others))
    diffs = [
        _diff(Path(file), [[n for n in some if n[0].file == file] for some in (recipe, others)])
        for file in files
    ]
    if not all(edit.in_patch for edit, _ in recipe):
        for each in edits:
            each.in_patch = False
        return patch_of(edits, [], others)
    for each in edits:  # Its flags are then the defaults.
        each.in_patch |= bool(recipe) and each.fixes == recipe[0][0].fixes
    left = [f"# Not in this patch: {' '.join(n.advice.split())}\n" for n in edits if not n.in_patch]
    return "".join([*dict.fromkeys(left), *diffs]) if any(diffs) else None


def _diff(file: Path, rounds: list[Rewrites]) -> str:
    try:
        name, text = file.resolve().relative_to(Path.cwd()).as_posix(), file.read_bytes().decode()
    except (OSError, ValueError):
        return ""  # It is gone, outside the working folder, or not UTF-8.
    before = after = text.split("\n")
    for rewrites in rounds:
        after = _rewritten(after, rewrites)
    names = [_quoted(f"{side}/{name}") for side in "ab"]
    rows = difflib.unified_diff(_with_endings(before), _with_endings(after), names[0], names[1])
    return "".join(each if each.endswith("\n") else each + NO_NEWLINE for each in rows)


def _rewritten(before: list[str], rewrites: Rewrites) -> list[str]:
    after, limit = before, len(before) + 1
    for edit, rewrite in sorted(rewrites, key=lambda each: -each[1].line):
        old = before[rewrite.line - 1 : rewrite.line + rewrite.before.count("\n")]
        is_current = [each.strip("\r\ufeff") for each in old] == rewrite.before.split("\n")
        if is_current and rewrite.line + len(old) <= limit:
            mark, ending = "\ufeff" * old[0].startswith("\ufeff"), "\r" * old[0].endswith("\r")
            new = mark + rewrite.after.replace("\n", ending + "\n") + "\r" * old[-1].endswith("\r")
            after, limit = rewrite._replace(after=new).applied_to(after), rewrite.line
            edit.in_patch = True
    return after


def _with_endings(lines: list[str]) -> list[str]:
    return [each + "\n" for each in lines[:-1]] + [each for each in lines[-1:] if each]


def _quoted(name: str) -> str:
    is_plain = name.isprintable() and not set(name) & set(' "\\')
    return name if is_plain else json.dumps(name, ensure_ascii=False)
