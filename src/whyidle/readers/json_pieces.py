"""Cuts a Chrome trace into pieces that are each a trace, so that it is never held whole."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from whyidle.model.errors import InputError

LONGEST_EVENT_BYTES = 2**26
TAIL_BYTES = 2**14
MOST_CUTS_TRIED = 4

_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[')
# Where one event may end and the next begin. If that is inside one, the piece will not parse.
_SEAM = re.compile(rb"\}\s*,\s*(?=\{)")


def looks_like(head: bytes) -> bool:
    # A log's line or a shell's prompt may begin with a bracket too.
    text = head[:4096].decode(json.detect_encoding(head), errors="replace")
    return re.match(r"\s*(\{|\[\s*([{\]]|$))", text) is not None


def as_utf8(chunks: Iterator[bytes], head: bytes) -> Iterator[bytes]:
    """PowerShell and Notepad save as UTF-16."""
    encoding = json.detect_encoding(head)
    if encoding.startswith("utf-8"):
        return chunks
    return map(str.encode, codecs.iterdecode(chunks, encoding, errors="replace"))


def decode(content: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"is JSON, but not a profiler's trace ({error}).") from error
    except RecursionError as error:
        raise InputError("is nested hundreds of levels deep, as no trace is.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "truncated" in str(error):
            raise InputError(
                "ends in the middle of the trace. Copy it again, or let the export finish."
            ) from error
        raise InputError(f"is not valid JSON ({error}). Export the trace again.") from error


def pieces(chunks: Iterator[bytes], kind: Any) -> Iterator[tuple[Any, bytes]]:
    """Each decoded, and as text. The first has what precedes the events, the last what follows."""
    held = next(chunks).removeprefix(codecs.BOM_UTF8)
    is_array = held[:4096].lstrip().startswith(b"[")
    opening, closing = (b"[", b"]") if is_array else (b'{"traceEvents":[', b"]}")
    before, failure = b"", None
    for chunk in chunks:
        seams = [*_SEAM.finditer(held, max(len(held) - TAIL_BYTES, 0))] or [*_SEAM.finditer(held)]
        rest = memoryview(held)
        for seam in (
            seams[::-1][:MOST_CUTS_TRIED] if before or is_array or _OPENING.search(held) else ()
        ):
            text = b"".join((before, rest[: seam.start() + 1], closing))
            try:
                yield decode(text, kind), text
            except InputError as error:
                failure = error
                continue
            before, rest, failure = opening, rest[seam.end() :], None
            break
        if len(rest) > LONGEST_EVENT_BYTES:
            raise failure or InputError(
                f"has {LONGEST_EVENT_BYTES >> 20} MiB with no event in it, as no trace has."
            )
        held = b"".join((rest, chunk))
    text = before + held
    yield decode(text, kind), text
