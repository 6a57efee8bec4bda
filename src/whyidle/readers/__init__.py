"""Turns files into a Recording. A new format is one module and one line in READERS."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from whyidle.model import storage
from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.stacks import Stacks
from whyidle.readers import kineto, smi, tensorflow

LARGEST_UNPACKED_BYTES = 2 * 2**30

# Whether some content looks like the format, and how to read it.
READERS: list[tuple[Callable[[bytes], bool], Callable[[bytes, Stacks], Recording]]] = [
    (lambda content: content.startswith(b"PK\x03"), lambda content, _: storage.load(content)),
    (tensorflow.looks_like, tensorflow.read),
    (kineto.looks_like, kineto.read),
]


def read(paths: Sequence[Path]) -> Recording:
    """One saved run, the traces of one job's ranks, or text from one machine."""
    notes: list[str] = []
    files = files_in(paths, notes)
    stacks = Stacks()
    read_files = [_read_file(file, stacks) for file in files]
    recordings = [each for each in read_files if not isinstance(each, str)]
    if not recordings:  # Text from several tools tells of one machine.
        with _blaming(files[0]):
            return smi.read("\n".join(map(str, read_files)), stacks)
    if len(recordings) < len(files):
        text, file = next(
            pair for pair in zip(read_files, files, strict=True) if isinstance(pair[0], str)
        )
        with _blaming(file):
            smi.read(str(text), stacks)
            raise InputError(
                "is nvidia-smi's text, and cannot be joined to a trace. Give it alone."
            )
    if len(recordings) == 1:
        recordings[0].notes += notes
        return recordings[0]
    processes = [process for recording in recordings for process in recording.processes]
    ranks = {process.rank for process in processes}
    if len(ranks) < len(processes) or any(each.stacks is not stacks for each in recordings):
        raise InputError(
            f"These {len(files)} files are not the ranks of one job. Explain them one at a "
            f"time, such as: whyidle explain {files[0]}"
        )
    notes += dict.fromkeys(note for recording in recordings for note in recording.notes)
    return Recording(stacks, sorted(processes, key=lambda process: process.rank), notes=notes)


def files_in(paths: Sequence[Path], notes: list[str]) -> list[Path]:
    return [file for path in paths for file in _expand(path, notes)]


def _is_report(file: Path) -> bool:
    """An earlier `-o` may have written beside the traces."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(64).split()[:2] == [b"{", b'"schema":']
    return False


def _expand(path: Path, notes: list[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    saved = sorted(path.glob(f"*{storage.SUFFIX}"), key=lambda file: file.stat().st_mtime_ns)
    if len(saved) > 1:
        notes.append(f"{path} holds {len(saved)} recordings. This is the newest, {saved[-1].name}.")
    traces = sorted([*path.glob("*.json"), *path.glob("*.json.gz")])
    # TensorBoard keeps one folder for each profile, and the same profile in several forms.
    profiles = sorted([*path.glob("*.xplane.pb"), *path.glob("plugins/profile/*/*.xplane.pb")])
    if len(profiles) > 1 and not saved:
        notes.append(
            f"{path} holds {len(profiles)} profiles. This is {profiles[-1].relative_to(path)}."
        )
    files = saved[-1:] or profiles[-1:] or [file for file in traces if not _is_report(file)]
    if not files:
        raise InputError(f"{path} holds no saved run and no .json, .json.gz or .xplane.pb trace.")
    return files


def _read_file(path: Path, stacks: Stacks) -> Recording | str:
    """Whatever is in no other format is taken for text."""
    with _blaming(path):
        content = _read_bytes(path)
        if not content or content.isspace():
            raise InputError("is empty. If a profiler wrote it, the job may have ended too soon.")
        for looks_like, read_format in READERS:
            if looks_like(content):
                return read_format(content, stacks)
        return smi.text_of(content)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        name = "The input" if str(path) == "-" else str(path)
        raise InputError(f"{name} {error}") from error


def _read_bytes(path: Path) -> bytes:
    too_large = InputError(
        f"is over {LARGEST_UNPACKED_BYTES // 2**30} GiB unpacked. Profile fewer steps."
    )
    try:
        if str(path) != "-" and path.stat().st_size > LARGEST_UNPACKED_BYTES:
            raise too_large
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        if not content.startswith(b"\x1f\x8b"):
            return content
        unpacked = io.BytesIO()
        with gzip.open(io.BytesIO(content)) as stream:
            while piece := stream.read(2**24):
                if unpacked.tell() + len(piece) > LARGEST_UNPACKED_BYTES:
                    raise too_large
                unpacked.write(piece)
        return unpacked.getvalue()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"is a cut or damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from error
