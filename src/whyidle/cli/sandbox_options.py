"""The options of the commands that run the job in the sandbox."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyidle.model.errors import InputError

if TYPE_CHECKING:
    from whyidle.probe.protect.hosts import Endpoint

SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}

Budget = Annotated[
    str, typer.Option(metavar="TIME", help="The longest it may take, such as 90s, 10m or 1h.")
]
Unprotected = Annotated[bool, typer.Option("--unprotected", help="Let trials write to your files.")]
AllowHost = Annotated[
    list[str] | None,
    typer.Option(
        metavar="HOST", help="Let trials reach this HOST, HOST:PORT, PORT or socket path."
    ),
]


def endpoints(texts: list[str] | None) -> "list[Endpoint]":
    return list(map(_endpoint, texts or []))


def seconds(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(s|m|min|h|)\s*", text)
    if match is None or not float(match[1]):
        raise InputError(f"--budget takes a time such as 90s, 10m or 1h, not {text!r}.")
    return float(match[1]) * SECONDS[match[2]]


def _endpoint(text: str) -> "Endpoint":
    from whyidle.probe.protect.hosts import parse_endpoint

    is_relative_path = text.startswith(".") or Path(text).is_socket()
    try:
        return parse_endpoint(str(Path(text).absolute()) if is_relative_path else text)
    except ValueError as error:
        raise InputError(
            f"--allow-host takes one HOST, HOST:PORT, PORT or socket's path, not {text!r}."
        ) from error
