"""What a file may hold of the job's command and source: only what is known to be harmless."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence

from whyidle.probe.core.literals import CREDENTIAL_NAME, HIDDEN, without_secret_literals

LONGEST_CODE = 200
LEFT_OUT = f"  # put back what {HIDDEN} stands for"

_NAME_PART = r"(?:[A-Z]?[a-z]{1,16}(?:[A-Z][a-z]{1,16}){0,3}|[A-Z]{1,16}|\d)\d{0,3}[a-z]?"
_NAME = rf"{_NAME_PART}(?:[_.-]{_NAME_PART}){{0,12}}"
# After a single -p, some programs take the password itself.
_FLAG = re.compile(rf"--(?:{_NAME})?|-[A-Za-z]\d{{0,3}}|-(?!p[^_]*$)[a-z][a-z_\d]{{1,31}}")
_SETTING = re.compile(rf"((?:--?|\+{{1,2}}|~)?{_NAME}=)([^=].*)", re.DOTALL)
_NUMBER = r"[-+]?(?:\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})(?:[eE][-+]?\d{1,2})?"
_NUMBERS = re.compile(rf"[\[(]?{_NUMBER}(?:[,:x]{_NUMBER})*[\])]?")
_KEYWORD = re.compile(
    r"(?i)|true|false|none|null|auto|cpu|gpu|cuda(:\d\d?)?|[bf][fp](16|32)|\d{1,3}|\{\w+\}"
    r"|run|launch|exec|train|fit"
)
# A dot in its first folder would make that a host.
_FILE = re.compile(
    r"(?![\w-]+\.[\w.-]+/)[\w./~+-]+\.(py|sh|ipynb|ya?ml|json|toml|cfg|txt|csv|pth?|ckpt)"
)
_MODULE = re.compile(r"[a-z_][a-z_\d]*(\.[a-z_][a-z_\d]*)*")


def harmless_command(command: Sequence[str]) -> list[str]:
    """Keep the program, the names of flags and settings, numbers and plain paths."""
    return [
        word if _is_program(previous, word) else _harmless_argument(previous, word)
        for previous, word in zip([None, *command], command, strict=False)
    ]


def _is_program(previous: str | None, word: str) -> bool:
    if previous is None:
        return not re.search(r"[\s=:]", word)
    return previous == "-m" and bool(_MODULE.fullmatch(word))


def _harmless_argument(previous: str | None, word: str) -> str:
    flag = previous if previous and previous.startswith("-") and "=" not in previous else ""
    if CREDENTIAL_NAME.search(flag) and not word.startswith("--"):
        return _harmless_value(flag, word)
    if _FLAG.fullmatch(word):
        return word
    if setting := _SETTING.fullmatch(word):
        return setting[1] + _harmless_value(setting[1], setting[2])
    return _harmless_value(flag, word)


def _harmless_value(name: str, value: str) -> str:
    if _KEYWORD.fullmatch(value):
        return value
    if CREDENTIAL_NAME.search(name):
        return HIDDEN
    is_path = _FILE.fullmatch(value) or os.path.exists(value) or shutil.which(value)
    return value if _NUMBERS.fullmatch(value) or is_path else HIDDEN


def command_line(words: Sequence[str]) -> str:
    """Quote a command for pasting into a shell."""
    return shlex.join(words) + LEFT_OUT * any(each.endswith(HIDDEN) for each in words)


def harmless_next_step(text: str) -> str:
    """In a report's next step, the job's own command follows the first ` -- `."""
    ours, dashes, command = text.removesuffix(LEFT_OUT).partition(" -- ")
    try:
        return ours + dashes + command_line(harmless_command(shlex.split(command)))
    except ValueError:  # Those dashes were inside a quoted path.
        return ours + dashes + HIDDEN


def quoted_line(line: str) -> str | None:
    """Return a line of the job's source as reports and recordings quote it."""
    return without_secret_literals(line.strip()[:LONGEST_CODE]) or None
