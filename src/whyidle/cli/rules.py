import difflib
import textwrap
from typing import Annotated

import typer

from whyidle.model.errors import InputError


def rules(
    name: Annotated[str | None, typer.Argument(help="One rule, such as slow-input.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="As the manual's page.")] = False,
) -> None:
    """Explain each finding, its evidence and its remedy."""
    from whyidle.rules import RULES

    chosen = sorted((rule for rule in RULES if name in (None, rule.name)), key=lambda r: r.name)
    if not chosen:
        close = difflib.get_close_matches(name or "", [rule.name for rule in RULES], n=1)
        hint = f"Did you mean {close[0]}?" if close else "List them with: whyidle rules"
        raise InputError(f"There is no rule named {name!r}. {hint}")
    blocks = [
        "# Rules\n\nWritten by `make docs`, from the text that `whyidle rules` prints."
    ] * markdown
    for rule in chosen:
        parts = [rule.problem, f"Evidence: {rule.evidence}", f"Remedy: {rule.remedy}"]
        if markdown:
            paragraphs = [textwrap.fill(part, 100, break_on_hyphens=False) for part in parts]
            blocks.append("\n\n".join([f"## {rule.name}", *paragraphs]))
        else:
            lines = [textwrap.fill(part, 78, break_on_hyphens=False) for part in parts]
            blocks.append(f"{rule.name}\n" + textwrap.indent("\n".join(lines), "  "))
    print("\n\n".join(blocks))
