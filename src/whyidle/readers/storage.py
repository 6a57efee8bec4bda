"""A saved recording: a zip of `recording.json` and one `.npy` file per column."""

import io
import secrets
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from msgspec.structs import replace

from whyidle.model.encoding import to_json
from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.secrets import harmless_command, quoted_line

FORMAT_VERSION = 2
SUFFIX = ".whyidle"
MANIFEST = "recording.json"
# Inside a JSON string these quotes would be escaped, so only keys match.
_FORMAT_1_KEYS = {b'"keras":true': b'"trainer":"keras"', b'"spied":': b'"attached":'}


class _Manifest(msgspec.Struct):
    format_version: int
    recording: msgspec.Raw


def save(recording: Recording, folder: Path) -> Path:
    """Write a new file in the folder. Nothing that is there already is touched."""
    path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}{SUFFIX}"
    file = path.open("xb")
    try:
        with file:
            write(recording, file)
    except OSError:
        path.unlink()  # Half a recording would spoil a later reading of the folder.
        raise
    return path


def write(recording: Recording, file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def store_column(column: Any) -> str:
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, column, allow_pickle=False)
            return name

        job = recording.job and replace(
            recording.job, command=harmless_command(recording.job.command)
        )
        body = msgspec.Raw(to_json(replace(recording, job=job), store_column))
        archive.writestr(MANIFEST, msgspec.json.encode(_Manifest(FORMAT_VERSION, body)))


def load(content: bytes) -> Recording:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if MANIFEST not in archive.namelist():
                raise InputError(
                    "is a zip file inside another file or a pipe. Give the zip file itself."
                )
            manifest = msgspec.json.decode(archive.read(MANIFEST), type=_Manifest)
            if manifest.format_version > FORMAT_VERSION:
                raise InputError(
                    f"is in format {manifest.format_version}, and this whyidle reads up to "
                    f"{FORMAT_VERSION}. Upgrade whyidle."
                )

            def read_column(_type: type, name: Any) -> Any:
                return np.load(io.BytesIO(archive.read(name)), allow_pickle=False)

            body = bytes(manifest.recording)
            for old, new in _FORMAT_1_KEYS.items() if manifest.format_version == 1 else ():
                body = body.replace(old, new)
            recording = msgspec.json.decode(body, type=Recording, dec_hook=read_column)
            # Earlier releases stored each line as it was.
            frames = recording.stacks.frames
            frames[:] = [replace(each, code=quoted_line(each.code or "")) for each in frames]
            return recording
    except (zipfile.BadZipFile, zlib.error, msgspec.DecodeError, KeyError, EOFError) as error:
        raise InputError(f"is a cut or damaged recording ({error}). Copy it again.") from error
