"""Unpacks a zip or tar file into a temporary folder, within limits."""

import io
import itertools
import re
import shutil
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from whyidle.model.errors import InputError
from whyidle.readers import source, storage

MOST_FILES = 10_000
PREFIX = "whyidle-unpacked-"
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    OSError,
)


class Unpacked:
    """Its folders last as long as it does."""

    def __init__(self) -> None:
        self._folders: list[str] = []
        weakref.finalize(self, _remove, self._folders)

    def files_of(self, path: Path) -> list[Path] | None:
        """None if it is no archive."""
        if not path.is_file():
            return None
        with source.opened(path) as file:
            try:
                if file.head[257:262] == b"ustar":
                    return self._unpack(path, _of_tar(file))
                if file.plain_path and file.head.startswith(b"PK\x03") and zipfile.is_zipfile(path):
                    with zipfile.ZipFile(path) as archive:
                        if any(each.endswith("/data.pkl") for each in archive.namelist()):
                            raise InputError("is a PyTorch checkpoint, and no trace or saved run.")
                        is_recording = storage.MANIFEST in archive.namelist()
                        return None if is_recording else self._unpack(path, _of_zip(archive))
            except _DAMAGE as error:
                raise InputError(f"cannot be unpacked ({error}). Unpack it yourself.") from error
        return None

    def _unpack(self, path: Path, members: Iterator[tuple[str, IO[bytes]]]) -> list[Path]:
        self._folders.append(tempfile.mkdtemp(prefix=PREFIX))
        root, files, total_bytes = Path(self._folders[-1], path.name), [], 0
        for count, (name, content) in enumerate(members, 1):
            if count > MOST_FILES:
                raise InputError(f"holds over {MOST_FILES:,} files. Unpack those that you need.")
            # A name may lead anywhere, and macOS adds a hidden twin of each file.
            parts = [each for each in PurePosixPath(name).parts if each.strip("./\\")]
            if not parts or parts[-1].startswith("._"):
                continue
            files.append(
                root.joinpath(*(each.replace("\\", "_").replace(":", "_") for each in parts))
            )
            files[-1].parent.mkdir(parents=True, exist_ok=True)
            with files[-1].open("wb") as copy:
                while chunk := content.read(source.CHUNK_BYTES):
                    total_bytes += copy.write(chunk)
                    source.refuse_bomb(total_bytes, path.stat().st_size)
        return sorted(set(files))


def as_given(text: str) -> str:
    """Names an unpacked file by its archive."""
    return re.sub(re.escape(str(Path(tempfile.gettempdir(), PREFIX))) + r"\w+.", "", text)


def _remove(folders: list[str]) -> None:
    for each in folders:
        shutil.rmtree(each, ignore_errors=True)


def _of_zip(archive: zipfile.ZipFile) -> Iterator[tuple[str, IO[bytes]]]:
    for each in archive.infolist():
        if not each.is_dir():
            with archive.open(each) as content:
                yield each.filename, content


def _of_tar(file: source.Source) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=_Chunks(file.chunks()), mode="r|") as archive:  # type: ignore[call-overload]
        for each in archive:
            if each.isfile() and (content := archive.extractfile(each)):
                yield each.name, content


class _Chunks:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = itertools.chain(chunks, itertools.repeat(b"")), io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (piece := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks))
        return piece or self._current.read(size)
