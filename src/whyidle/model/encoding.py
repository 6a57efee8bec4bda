"""JSON for text that came from the system, where a path need not be UTF-8."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")


def valid_unicode(text: str) -> str:
    return _UNDECODED_BYTE.sub("\N{REPLACEMENT CHARACTER}", text)


def plain_number(number: Any) -> Any:
    """NumPy's scalars pass for Python's everywhere but in an encoder."""
    return number.item()


def to_json(value: Any, enc_hook: Callable[[Any], Any] = plain_number) -> bytes:
    plain = msgspec.to_builtins(value, enc_hook=enc_hook, str_keys=True)
    return msgspec.json.encode(json.loads(valid_unicode(json.dumps(plain, ensure_ascii=False))))
