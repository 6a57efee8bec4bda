"""Where the user sets something: in a call, a variable, a flag or an override."""

from pathlib import PurePath
from typing import Literal

import msgspec

_PYTHON = {"true": "True", "false": "False"}
FORK_STATEMENT = 'multiprocessing.set_start_method("fork", force=True)'
FORK_ADVICE = (
    f"Also call {FORK_STATEMENT} after the imports: otherwise each worker runs the script again."
)


class Control(msgspec.Struct, frozen=True):
    form: Literal["argument", "variable", "flag", "override"]
    name: str
    callee: str = ""  # As the source has it.
    file: str = ""
    line: int = 0
    literal: str | None = None  # In place of the fix's own value.
    caveat: str = ""
    code: str | None = None  # Of a setting that a finding blames.

    def text(self, value: str) -> str:
        text = self.literal or _PYTHON.get(value, value)
        return text.strip('"') if self.form in ("flag", "override") else text

    def phrase(self, value: str | None = None) -> str:
        """Such as 'num_workers=4 at train.py:58'; with no value, only what to change."""
        glue = {"variable": " = ", "flag": " "}.get(self.form, "=")
        setting = self.name if value is None else f"{self.name}{glue}{self.text(value)}"
        if self.form in ("flag", "override"):
            return f"{setting} on the command line"
        owner = self.callee.rpartition(".")[2]
        within = f" in {owner}" if owner and not owner.endswith("Loader") else ""
        return (
            setting + within + (f" at {PurePath(self.file).name}:{self.line}" if self.file else "")
        )
