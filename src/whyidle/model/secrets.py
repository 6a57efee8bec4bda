import re
from collections.abc import Sequence

_SECRET_FLAG = re.compile(r"--?[\w.-]*(token|key|secret|password)", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    r"((?:\b[A-Z_][A-Z0-9_]*=)|(?i:(?:token|key|secret|password)[= ]))\S+",
)
_ASSIGNED_SECRET = re.compile(
    r"""((?:token|[_-]key|apikey|secret|password)["']?\s*[=:]\s*["']?|\bkey\s*=\s*["'])[^\s"',)]+""",
    re.IGNORECASE,
)


def without_secrets(command: Sequence[str]) -> list[str]:
    """A recording gets shared, and a command may set variables or pass keys."""
    return [
        "..." if _SECRET_FLAG.fullmatch(previous) else _SECRET_VALUE.sub(r"\1...", argument)
        for previous, argument in zip(["", *command], command, strict=False)
    ]


def without_assigned_secrets(text: str) -> str:
    """In source code or a message, where a variable's value is as a rule no secret."""
    return _ASSIGNED_SECRET.sub(r"\1...", text)
