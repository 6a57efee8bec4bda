"""A way to run the job: fixes inside it, and values for its own flags. Stored as whyidle.toml."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from whyidle.model.errors import InputError
from whyidle.model.fixes import parse_fix
from whyidle.model.plan import LoaderIdentity

FILE_NAME = "whyidle.toml"
FORMAT_VERSION = 1
HEADER = "# Written by whyidle tune. Use it with: whyidle run --apply FILE -- COMMAND\n"
LARGEST_BYTES = 2**20

Scalar = str | int | float | bool


class Setup(msgspec.Struct, frozen=True):
    fixes: dict[str, str] = {}
    flags: dict[str, str] = {}
    loader: LoaderIdentity | None = None

    @property
    def labels(self) -> list[str]:
        return [f"{name}={value}" for name, value in (*self.flags.items(), *self.fixes.items())]

    def plus(self, change: "Setup") -> "Setup":
        return Setup(self.fixes | change.fixes, self.flags | change.flags, self.loader)

    def fill(self, command: Sequence[str]) -> list[str]:
        """Braces around any other name are the command's own."""

        def value(match: re.Match[str]) -> str:
            return self.flags.get(match[1], match[0])

        return [re.sub(r"\{([^{}]+)\}", value, argument) for argument in command]


class _File(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    fixes: list[str] | dict[str, Scalar] | None = None
    format_version: int | None = None
    vary: dict[str, Scalar] = {}
    loader: LoaderIdentity | None = None


def encode(setup: Setup) -> bytes:
    fixes = Setup(setup.fixes).labels
    stored = _File(fixes, FORMAT_VERSION, dict(setup.flags), setup.loader if fixes else None)
    return HEADER.encode() + msgspec.toml.encode(stored)


def load(path: Path) -> Setup:
    path = path / FILE_NAME if path.is_dir() else path
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise InputError(f"It is over 1 MiB, so it is no {FILE_NAME}.")
        table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        if (version := table.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"It is in format {version!r}, which needs a later whyidle.")
        stored = msgspec.convert(table, _File)
        texts = stored.fixes or []
        if isinstance(texts, dict):
            texts = [f"{name}={value}" for name, value in texts.items()]
        flags = {name: str(value) for name, value in stored.vary.items()}
        return Setup(dict(map(parse_fix, texts)), flags, stored.loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except RecursionError as error:
        raise InputError(
            f"Cannot apply {path}: it is nested too deeply for a {FILE_NAME}."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot apply {path}: it is not UTF-8. Save it as UTF-8.") from error
    except (msgspec.DecodeError, InputError) as error:
        raise InputError(f"Cannot apply {path}: {error}") from error
