"""whyidle.toml: fixes inside the job, and values for its own flags."""

import difflib
import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from whyidle.fixes import FIXES
from whyidle.fixes.number_edits import edited_sources
from whyidle.model.errors import InputError
from whyidle.model.plan import LoaderIdentity, Plan, Setup
from whyidle.model.terms import OwnTerms
from whyidle.probe.core.literals import without_secret_literals

FILE_NAME = "whyidle.toml"
PLAIN_FORMAT, RECIPE_FORMAT = 1, 2  # Releases that know only the first can read most files.
HEADER = "# Written by whyidle tune. Use it with: whyidle run --apply FILE -- COMMAND\n"
LARGEST_BYTES = 2**20

Scalar = str | int | float | bool


class _File(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    fixes: list[str] | dict[str, Scalar] | None = None
    format_version: int | None = None
    vary: dict[str, Scalar] = {}
    loader: LoaderIdentity | None = None
    own_terms: OwnTerms | None = None


def parse_fix(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    fix = FIXES.get(name)
    if fix is None:
        close = difflib.get_close_matches(name, FIXES, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The fixes are: {', '.join(FIXES)}."
        raise InputError(f"There is no fix named {name!r}. {hint}")
    if value.lower() in fix.values:
        return name, value.lower()
    if not fix.values and re.fullmatch(r"[0-9]{1,9}", value) and int(value) >= fix.least:
        return name, str(int(value))
    if (
        fix.is_factor
        and re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}(e[-+]?[0-9]{1,2})?", value)
        and float(value)
    ):
        return name, value
    wanted = " or ".join(fix.values) or f"a whole number from {fix.least}"
    wanted = "a number above 0" if fix.is_factor else wanted
    raise InputError(f"The fix {name} takes {wanted}, not {value!r}.")


def encode(setup: Setup) -> bytes:
    fixes = Setup(setup.fixes).labels
    own = setup.own_terms
    # So that the file serves a copy of the project too.
    own = own and replace(
        own, edits=[replace(n, at=replace(n.at, file=_portable(n.at.file))) for n in own.edits]
    )
    version = RECIPE_FORMAT if own else PLAIN_FORMAT
    stored = _File(fixes, version, dict(setup.flags), setup.loader if fixes else None, own)
    return HEADER.encode() + msgspec.toml.encode(stored)


def _portable(file: str) -> str:
    return os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file


def plan_of(setup: Setup) -> Plan:
    """Return what the probe needs to run a job with this setup."""
    sources = edited_sources(setup.own_terms.edits) if setup.own_terms else {}
    return Plan(setup.switches, setup.loader, sources=sources)


def load(path: Path) -> Setup:
    path = path / FILE_NAME if path.is_dir() else path
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise InputError(f"It is over 1 MiB, so it is no {FILE_NAME}.")
        table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        if (version := table.get("format_version", PLAIN_FORMAT)) not in (
            PLAIN_FORMAT,
            RECIPE_FORMAT,
        ):
            raise InputError(f"It is in format {version!r}, which needs a later whyidle.")
        stored = msgspec.convert(table, _File)
        texts = stored.fixes or []
        if isinstance(texts, dict):
            texts = [f"{name}={value}" for name, value in texts.items()]
        flags = {name: str(value) for name, value in stored.vary.items()}
        # The probe compares the line without its secrets, and the file may quote it whole.
        loader = stored.loader
        loader = loader and replace(loader, line=without_secret_literals(loader.line))
        setup = Setup(dict(map(parse_fix, texts)), flags, loader, own_terms=stored.own_terms)
        if "accumulation" in setup.switches:
            raise InputError("accumulation needs the edits that tune saves with it.")
        return setup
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
