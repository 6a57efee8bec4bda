"""Puts new numbers into the text of source files, for a job that is run with a recipe."""

import os
import tokenize
import zlib
from collections import defaultdict
from collections.abc import Iterable

from whyidle.model.errors import InputError
from whyidle.model.terms import NumberEdit


def checksum_of(line: str) -> int:
    return zlib.crc32(line.rstrip().encode())


def edited_line(line: str, edits: Iterable[NumberEdit]) -> str:
    text = line.encode()
    for each in sorted(edits, key=lambda each: each.at.start)[::-1]:
        before, new = text[: each.at.start], repr(each.value)
        if each.at.keyword:
            new = f"{', ' * (before.rstrip()[-1:] not in (b'(', b''))}{each.at.keyword}={new}"
        text = before + new.encode() + text[each.at.end :]
    return text.decode()


def edited_sources(edits: Iterable[NumberEdit]) -> dict[str, str]:
    """Return the text of each file with its edits, by its real path. No line moves."""
    by_file: dict[str, list[NumberEdit]] = defaultdict(list)
    for each in edits:
        by_file[os.path.realpath(each.at.file)].append(each)
    return {file: _edited(file, some) for file, some in by_file.items()}


def _edited(file: str, edits: list[NumberEdit]) -> str:
    try:
        with tokenize.open(file) as source:
            lines = source.readlines()
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"The recipe changes {file}, which cannot be read.") from error
    checksums, by_place = list(map(checksum_of, lines)), defaultdict(list)
    for each in edits:
        places = [n for n, checksum in enumerate(checksums) if checksum == each.line_checksum]
        places = [each.at.line - 1] if each.at.line - 1 in places else places
        if len(places) != 1:
            raise InputError(
                f"Line {each.at.line} of {file} has changed since it was tuned. If you have made "
                "the recipe's edits, run without --apply. Otherwise tune again."
            )
        by_place[places[0]].append(each)
    return "".join(edited_line(line, by_place[n]) for n, line in enumerate(lines))
