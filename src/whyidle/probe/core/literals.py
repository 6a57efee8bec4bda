"""Keeps of the job's source lines and error messages only the text that cannot be a credential."""

import re
from typing import Any

HIDDEN = "..."
# Beside one of these, even an ordinary word may be a password.
CREDENTIAL_NAME = re.compile(
    r"token(?=[\"']?\s*([=:]|$))|_token\b|secret|passw|passphr|pwd|pass\b|\bpw\b|\bpin\b|auth(?!or\b)|credential"
    r"|key(?!s|point|word)|login|bearer|connect|cookie|hook(?!\()|dsn|signature",
    re.IGNORECASE,
)
# A literal, which a cut line may leave open, or a comment.
_TEXT = re.compile(r"""("{3}|'{3}|"|')((?:\\.|[^\\])*?\\?)(\1|\Z)|(#)([^\n]*)()""", re.DOTALL)
_WORD = re.compile(r"[^\W_]+")
_PLAIN_WORD = re.compile(r"\w{1,4}|[a-z]{1,12}|(b?float|u?int)\d\d|\d{1,6}")
_WORD_OF_PROSE = re.compile(r"[A-Z][a-z]{1,11}")
_ADDRESS_OR_CODE = re.compile(r"://|@|[?&]\w+=|(?=[\w:-]{13})(\w+[-:]){2}|^(?=.{13})\w+[-:]\w+$")
_NAME = re.compile(r"[a-z_]{1,32}|[A-Z_]{1,32}|[A-Z][a-z]+(-[A-Za-z]+)*")
_LOOKS_UP = re.compile(r"([\w\])]\[|\.get\(|getenv\()$")
_IN_MESSAGE = re.compile(
    r"(?<=://)[^\s'\"]+|(?<=\?)\w+=\S+|(?=[\w+/=-]*\d)[\w+=-]{16,}|(?=\w*[a-z][A-Z])\w{24,}"
)
_AFTER_NAME = re.compile(
    r"""((?:token|secret|passw\w*|auth\w*|credentials?|[_-]key|apikey)["']?\s*[=:]|Bearer).*""",
    re.IGNORECASE,
)


def without_secret_literals(code: str) -> str:
    """Replace each string or comment with three dots, unless it is made of ordinary words."""
    is_sensitive = bool(CREDENTIAL_NAME.search(code))

    def kept(match: Any) -> str:
        opening, text, closing = match.group(1, 2, 3) if match.group(1) else match.group(4, 5, 6)
        is_key = _LOOKS_UP.search(code[: match.start()]) or code[match.end() :].startswith(":")
        if is_key and _NAME.fullmatch(text):
            return str(match.group())
        is_harmless = not _WORD.search(text) or (not is_sensitive and _is_plain(text))
        return str(opening + (text if is_harmless else HIDDEN) + closing)

    return _TEXT.sub(kept, code)


def _is_plain(text: str) -> bool:
    return not _ADDRESS_OR_CODE.search(text) and all(
        _PLAIN_WORD.fullmatch(word) or (" " in text and _WORD_OF_PROSE.fullmatch(word))
        for word in _WORD.findall(text)
    )


def without_secret_words(message: str) -> str:
    """Take addresses, and all that looks like a key, out of an error message."""
    return _IN_MESSAGE.sub(HIDDEN, _AFTER_NAME.sub(r"\1" + HIDDEN, message))
