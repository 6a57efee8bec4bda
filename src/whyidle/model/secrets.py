"""Keeps passwords and keys out of what gets shared, and leaves the rest of a command runnable."""

import re
import shlex
from collections.abc import Sequence

from whyidle.probe.adapters import SETTING_PREFIXES

HIDDEN = "..."

_NAME = re.compile(
    r"(?<![\w./-])(?P<name>-{0,2}[A-Za-z_][\w.-]*)(?P<joint>=| +(?!-))(?=(?P<value>\S+))"
)
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|webhook|(api|access|auth)key)$"
    r"|(^|_)(pass|pwd|auth)$"
    r"|(^|(^|_)(api|access|private|secret|auth|license|wandb|comet|openai|account)_)key$"
)
# These name a field or a vocabulary's token as often as a secret, so the value decides.
_UNCLEAR_NAME = re.compile(r"(key|token|hook)$")
_FIELD_OR_TOKEN = re.compile(
    r"[a-z_./]{0,24}|[a-z_./]{0,4}\d{1,2}|-?\d{1,6}|[<\[].*[>\]]|True|False"
)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_PLAIN_VARIABLE = re.compile(f"(CUDA|NCCL|GLOO|OMP|MKL|{'|'.join(SETTING_PREFIXES)})_|PYTHON")
# Letters and digits run together, but for a path or a name such as resnet50.
_LIKE_A_KEY = re.compile(r"(?![/.~]|[a-z]+\d{2,3}$).*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{7}")
_URL_PASSWORD = re.compile(r"(?<=://)([^\s/:@]*:)[^\s/@]+(?=@)")
_ASSIGNED_SECRET = re.compile(
    r"""((?:token|[_-]key|apikey|secret|password)["']?\s*[=:]\s*["']?|\bkey\s*=\s*["'])[^\s"',)]+""",
    re.IGNORECASE,
)


def without_secrets(command: Sequence[str]) -> list[str]:
    result = []
    for previous, argument in zip(["", *command], command, strict=False):
        is_value = previous.startswith("-") and "=" not in previous and argument[:2] != "--"
        if is_value and _is_secret(previous, argument):
            result.append(HIDDEN)
        else:
            result.append(_URL_PASSWORD.sub(rf"\1{HIDDEN}", _hidden_in(argument)))
    return result


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    if _SECRET_NAME.search(words):
        return True
    if _VARIABLE.fullmatch(name) and not _PLAIN_VARIABLE.match(name) and _LIKE_A_KEY.match(value):
        return True
    is_login = re.search(r"(^|(hf|hub|auth|access|api|github)_?)token$", words)
    return bool(is_login or (_UNCLEAR_NAME.search(words) and not _FIELD_OR_TOKEN.fullmatch(value)))


def _hidden_in(argument: str) -> str:
    for match in reversed(list(_NAME.finditer(argument))):
        name, (start, end) = match["name"], match.span("value")
        if (match["joint"] == "=" or name.startswith("-")) and _is_secret(name, match["value"]):
            argument = argument[:start] + HIDDEN + argument[end:]
    return argument


def command_line(words: Sequence[str]) -> str:
    """For pasting into a shell. `words` have been through `without_secrets`."""
    hidden = any(word == HIDDEN or re.search(r"[=: ]\.\.\.($|[@ ])", word) for word in words)
    return shlex.join(words) + (f"  # put your secret back for {HIDDEN}" if hidden else "")


def without_assigned_secrets(text: str) -> str:
    """In source code or a message, where a variable's value is as a rule no secret."""
    return _ASSIGNED_SECRET.sub(rf"\1{HIDDEN}", text)
