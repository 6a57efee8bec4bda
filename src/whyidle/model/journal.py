"""Decodes the lines of a journal into the probe's own records."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from whyidle.probe.core import records


def decode_records(lines: Iterable[bytes]) -> Iterator[Any]:
    for line in lines:
        # A line may be cut short by a kill or a full disk, or still be on its way.
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            # Only the standard library decodes the escapes of a path that is not UTF-8.
            kind, *fields = (json.loads if b"\\u" in line else msgspec.json.decode)(line)
            yield getattr(records, kind)._make(fields)
