"""Edits as one unified diff, for `git apply` or `patch -p1` in the working folder."""

import difflib
import json
from pathlib import Path

from whyidle.fixes.rewriting import Rewrite
from whyidle.model.tuning import Edit

NO_NEWLINE = "\n\\ No newline at end of file\n"


def patch_of(edits: list[Edit], rewrites: list[tuple[Edit, Rewrite]]) -> str | None:
    """It marks the edits that it holds, and names the others first."""
    files = dict.fromkeys(edit.file or "" for edit, _ in rewrites)
    diffs = [_diff(Path(file), [n for n in rewrites if n[0].file == file]) for file in files]
    left = [f"# Not in this patch: {' '.join(n.advice.split())}\n" for n in edits if not n.in_patch]
    return "".join(left + diffs) if any(diffs) else None


def _diff(file: Path, rewrites: list[tuple[Edit, Rewrite]]) -> str:
    try:
        name, text = file.resolve().relative_to(Path.cwd()).as_posix(), file.read_bytes().decode()
    except (OSError, ValueError):
        return ""  # It is gone, outside the working folder, or not UTF-8.
    before = after = text.split("\n")
    limit = len(before) + 1
    for edit, rewrite in sorted(rewrites, key=lambda each: -each[1].line):
        old = before[rewrite.line - 1 : rewrite.line + rewrite.before.count("\n")]
        is_current = [each.strip("\r\ufeff") for each in old] == rewrite.before.split("\n")
        if is_current and rewrite.line + len(old) <= limit:
            mark, ending = "\ufeff" * old[0].startswith("\ufeff"), "\r" * old[0].endswith("\r")
            new = mark + rewrite.after.replace("\n", ending + "\n") + "\r" * old[-1].endswith("\r")
            after, limit, edit.in_patch = (
                rewrite._replace(after=new).applied_to(after),
                rewrite.line,
                True,
            )
    names = [_quoted(f"{side}/{name}") for side in "ab"]
    rows = difflib.unified_diff(_with_endings(before), _with_endings(after), names[0], names[1])
    return "".join(each if each.endswith("\n") else each + NO_NEWLINE for each in rows)


def _with_endings(lines: list[str]) -> list[str]:
    return [each + "\n" for each in lines[:-1]] + [each for each in lines[-1:] if each]


def _quoted(name: str) -> str:
    is_plain = name.isprintable() and not set(name) & set(' "\\')
    return name if is_plain else json.dumps(name, ensure_ascii=False)
