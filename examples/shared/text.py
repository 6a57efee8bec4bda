"""Reads the user's text files, or else makes data from the English that ships with Python."""

import re
import sys
import sysconfig
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

PAD, UNKNOWN, START, END = range(4)
LONGEST_SENTENCE = 60
LABEL = "__label__"


def read_rows(path: Path) -> list[str]:
    try:
        content = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        sys.exit(f"{path} cannot be read: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8.")
    rows = [row.strip() for row in content.split("\n")]
    if not any(rows):
        sys.exit(f"{path} is empty.")
    return rows


def read_lines(path: Path) -> list[str]:
    return list(filter(None, read_rows(path)))


def read_pairs(source: Path, target: Path) -> list[tuple[list[str], list[str]]]:
    rows = [read_rows(source), read_rows(target)]
    lines = [list(filter(None, each)) for each in rows]
    if len(lines[0]) != len(lines[1]):
        sys.exit(
            f"{source} has {len(lines[0]):,} lines of text and {target} has {len(lines[1]):,}. "
            "Parallel files need one line for each pair."
        )
    blanks = [
        [number for number, row in enumerate(each[: _last(each)], 1) if not row] for each in rows
    ]
    if len(blanks[0]) == len(blanks[1]) and blanks[0] != blanks[1]:
        first = min(set(blanks[0]) ^ set(blanks[1]))
        sys.exit(
            f"Line {first} is blank in only one of {source} and {target}, so the pairs after it "
            f"are unclear."
        )
    return [(words(left), words(right)) for left, right in zip(*lines, strict=True)]


def _last(rows: list[str]) -> int:
    return max(number for number, row in enumerate(rows, 1) if row)


def read_labelled(path: Path) -> list[tuple[list[str], list[str]]]:
    """fastText's format: each line has its words, and its labels as __label__name."""
    examples = []
    for number, row in enumerate(read_rows(path), 1):
        labels = [each.removeprefix(LABEL) for each in row.split() if each.startswith(LABEL)]
        text = words(" ".join(each for each in row.split() if not each.startswith(LABEL)))
        if row and not (labels and text):
            sys.exit(f"Line {number} of {path} has no {'text' if labels else LABEL + 'name'}.")
        examples += [(text, labels)] * bool(row)
    return examples


def words(line: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", line.lower())[:LONGEST_SENTENCE]


def _sentences(text: str) -> list[str]:
    paragraphs = (" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    found = (each for paragraph in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", paragraph))
    return [each for each in found if re.fullmatch(r"[A-Z][\w ,;:'\"()*.-]{12,400}\.", each)]


def built_in_lines() -> list[str]:
    """The sentences of the standard library's docstrings."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "logging", "tkinter", "unittest", "http", "xml/dom", "urllib")
    files = [file for folder in ("", *packages) for file in sorted((root / folder).glob("*.py"))]
    texts = [doc for file in files for doc in file.read_text("latin-1").split('"""')[1::2]]
    return list(
        dict.fromkeys(each for text in (*texts, *topics.values()) for each in _sentences(text))
    )


def built_in_pairs() -> list[tuple[list[str], list[str]]]:
    """English, and a made-up language that has no articles and spells each word backwards."""
    english = [words(line) for line in built_in_lines()]
    return [
        (each, [word[::-1] for word in each if word not in ("a", "an", "the")]) for each in english
    ]


def built_in_labelled() -> list[tuple[list[str], list[str]]]:
    """The sentences of Python's help, each with the topics that it stands in."""
    labels = defaultdict(set)
    for topic, text in topics.items():
        for sentence in _sentences(text):
            labels[sentence].add(topic)
    return [(words(sentence), sorted(names)) for sentence, names in labels.items()]


class Vocabulary:
    def __init__(self, sequences: Iterable[Iterable[str]], most: int) -> None:
        counts = Counter(token for sequence in sequences for token in sequence)
        self.tokens = ["<pad>", "<unk>", "<s>", "</s>", *dict(counts.most_common(most - 4))]
        self.ids = {token: number for number, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [self.ids.get(token, UNKNOWN) for token in tokens]


def held_out(examples: list) -> tuple[list, list]:
    """For training, and for validation."""
    if len(examples) < 4:
        sys.exit(f"There are only {len(examples)} examples: too few to train and validate on.")
    every = max(len(examples) // 256, min(10, len(examples)))
    return [each for n, each in enumerate(examples) if n % every], examples[::every]
