"""Turns files into Recordings. A new format is one module and one line in READERS."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.stacks import Stacks
from whyidle.readers import (
    archives,
    exported_trace,
    json_pieces,
    kineto,
    nsight,
    smi,
    source,
    storage,
    tensorflow,
)

TRACE_PATTERNS = ("*.sqlite", *(f"*.json{each}" for each in ("", ".gz", ".xz", ".bz2", ".zst")))
PROFILE_PATTERNS = ("*.xplane.pb", "plugins/profile/*/*.xplane.pb")

# Whether a file's first bytes look like the format, and how to read it.
READERS: list[tuple[Callable[[bytes], bool], Callable[[source.Source, Stacks], Recording]]] = [
    (lambda head: head.startswith(b"PK\x03"), lambda file, _: storage.load(file.whole())),
    (exported_trace.looks_like, exported_trace.read),
    (nsight.looks_like, nsight.read),
    (tensorflow.looks_like, tensorflow.read),
    (json_pieces.looks_like, kineto.read),
]


def read_file(path: Path, on_read: Callable[[int], None] = lambda _: None) -> Recording | smi.Text:
    """Whatever is in no other format is taken for text."""
    with _blaming(path):
        nsight.refuse_report(path)
        with source.opened(path, on_read) as file:
            if len(file.head) < source.CHUNK_BYTES and not file.head.strip():
                raise InputError(
                    "is empty. If a profiler wrote it, the job may have ended too soon."
                )
            for looks_like, read_format in READERS:
                if looks_like(file.head):
                    return read_format(file, Stacks())
            return smi.text_of(file)


def read_texts(path: Path, texts: Sequence[smi.Text]) -> Recording:
    """Text from several tools tells of one machine. An error names the path."""
    with _blaming(path):
        return smi.read(texts, Stacks())


def files_in(paths: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(file for path in paths for file in _expand(path)))


def with_archives_unpacked(files: Sequence[Path], unpacked: archives.Unpacked) -> list[Path]:
    found = []
    for file in files:
        with _blaming(file):
            inside = unpacked.files_of(file)
            if inside == []:
                raise InputError("is an archive with no file in it.")
        found += [file] if inside is None else _wanted_among(inside)
    return found


def _wanted_among(files: list[Path]) -> list[Path]:
    for patterns in ((f"*{storage.SUFFIX}",), PROFILE_PATTERNS[:1], TRACE_PATTERNS):
        if wanted := [n for n in files if any(map(n.match, patterns)) and not _is_report(n)]:
            return wanted
    return files


def _is_report(file: Path) -> bool:
    """An earlier `-o` may have written beside the traces."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(64).split()[:2] == [b"{", b'"schema":']
    return False


def _expand(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    saved = (f"*{storage.SUFFIX}", f"*/*{storage.SUFFIX}")
    # TensorBoard keeps each profile in several forms.
    for patterns in (saved[:1], PROFILE_PATTERNS, TRACE_PATTERNS, saved[1:], ("*.nsys-rep",)):
        if files := sorted(f for each in patterns for f in path.glob(each) if not _is_report(f)):
            return files
    raise InputError(
        f"{path} holds no saved run and no .json, .json.gz, .xplane.pb or .sqlite trace. "
        "To read nvidia-smi's text or an archive, name the file itself."
    )


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        name = "The input" if str(path) == "-" else archives.as_given(str(path))
        raise InputError(f"{name} {error}") from error
