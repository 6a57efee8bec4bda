"""Keeps passwords and keys out of what gets shared, and leaves the rest of a command runnable."""

import re
import shlex
from collections.abc import Sequence

HIDDEN = "..."

_NAME = re.compile(
    r"(?<![\w./-])(?P<name>-{0,2}[A-Za-z_][\w.-]*)(?P<joint>=| +(?!-))(?=(?P<value>\S+))"
)
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|(api|access|auth)(key|token))$"
    r"|(^|(^|_)(api|access|private|secret|auth|license|wandb|comet|openai|account)_)key$"
    r"|(^|_)token$"
)
# Tokens of a vocabulary, and switches.
_NOT_SECRET = re.compile(
    r"(^|_)(pad|padding|eos|bos|unk|mask|sep|cls|class|start|end|stop|special|placeholder|"
    r"initializer|first|last|next|per|by|max|min|no|use|use_auth)_token$"
)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_LIKE_A_KEY = re.compile(r"(?![/.~]).*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{7}")
_URL_PASSWORD = re.compile(r"(?<=://)([^\s/:@]*:)[^\s/@]+(?=@)")
_ASSIGNED_SECRET = re.compile(
    r"""((?:token|[_-]key|apikey|secret|password)["']?\s*[=:]\s*["']?|\bkey\s*=\s*["'])[^\s"',)]+""",
    re.IGNORECASE,
)


def without_secrets(command: Sequence[str]) -> list[str]:
    """Values go by their names. A variable set ahead of the program also goes by its looks."""
    result, sets_variables = [], True
    for previous, argument in zip(["", *command], command, strict=False):
        sets_variables = previous in ("env", "-c", "-e") or (sets_variables and "=" in previous)
        is_value = previous.startswith("-") and "=" not in previous and argument[:1] != "-"
        if is_value and _is_secret(previous):
            result.append(HIDDEN)
        else:
            result.append(_URL_PASSWORD.sub(rf"\1{HIDDEN}", _hidden_in(argument, sets_variables)))
    return result


def _is_secret(name: str) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    is_variable = _VARIABLE.fullmatch(name) and words.endswith("_key")
    return bool((_SECRET_NAME.search(words) or is_variable) and not _NOT_SECRET.search(words))


def _hidden_in(argument: str, sets_variables: bool) -> str:
    for match in reversed(list(_NAME.finditer(argument))):
        name, (start, end) = match["name"], match.span("value")
        if match["joint"] != "=" and not name.startswith("-"):
            continue
        suspect = sets_variables and _VARIABLE.fullmatch(name) and _LIKE_A_KEY.match(match["value"])
        if suspect or _is_secret(name):
            argument = argument[:start] + HIDDEN + argument[end:]
    return argument


def command_line(words: Sequence[str]) -> str:
    """For pasting into a shell. `words` have been through `without_secrets`."""
    hidden = any(word == HIDDEN or re.search(r"[=: ]\.\.\.($|[@ ])", word) for word in words)
    return shlex.join(words) + (f"  # put your secret back for {HIDDEN}" if hidden else "")


def without_assigned_secrets(text: str) -> str:
    """In source code or a message, where a variable's value is as a rule no secret."""
    return _ASSIGNED_SECRET.sub(rf"\1{HIDDEN}", text)
