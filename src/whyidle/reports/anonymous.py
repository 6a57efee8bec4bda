"""Takes out of a result what would tell who ran it, and where."""

import contextlib
import getpass
import re
import socket
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from whyidle.model.encoding import to_json

T = TypeVar("T")

SHORTEST_NAME = 3
# These tell nothing, and are words that a report needs.
COMMON_NAMES = {"root", "user", "admin", "ubuntu", "localhost", "gpu", "cpu", "python", "train"}
_PATH = re.compile(r"(?<![\w.:/×%)\]])(?:~\w*|[A-Za-z]:)?(?:[/\\][^\s/\\'\"`,;()]+){2,}[/\\]?")
_HOME = re.compile(r"[/\\](?:home|Users)[/\\]([^\s/\\'\"]+)")
_ADDRESS = re.compile(r"(?<=://)[^\s/'\"]+")
_FILE_FIELDS = ("file", "python")
_KEYWORD_FIELDS = ("role", "per", "outcome", "risk", "unit", "step", "sample", "results", "what")


def anonymous(result: T) -> T:
    """Paths keep their last name, or their place within a package. Commands are dropped."""
    plain = msgspec.json.decode(to_json(result))
    names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with contextlib.suppress(OSError, KeyError):
        names.add(getpass.getuser())
    names.update(name for text in _texts(plain) for name in _HOME.findall(text))
    kept = [
        re.escape(n) for n in names if len(n) >= SHORTEST_NAME and n.lower() not in COMMON_NAMES
    ]
    private = re.compile(
        rf"(?<![^\W_])({'|'.join(sorted(kept, key=len, reverse=True)) or '(?!)'})(?![^\W_])"
    )

    def cleaned(value: Any, field: str = "") -> Any:
        if isinstance(value, dict):
            return {
                key: None if key == "next" else cleaned(each, key) for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [cleaned(each, field.removesuffix("s")) for each in value]
        if not isinstance(value, str) or field in _KEYWORD_FIELDS:
            return value
        text = (
            _shortened(value)
            if field in _FILE_FIELDS
            else _PATH.sub(lambda m: _shortened(m[0]), value)
        )
        if field != "command":  # Those are ours, and name public addresses.
            text = _ADDRESS.sub("...", text)
        return private.sub("...", text)

    return msgspec.convert(cleaned(plain), type(result))


def _shortened(path: str) -> str:
    _, package, inside = path.rpartition("-packages/")
    return inside if package else re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
