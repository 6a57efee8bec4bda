"""The fixes that can be applied inside a job, by name, and the least risk that each carries."""

import difflib
import re
from dataclasses import dataclass
from typing import Literal

from whyidle.model.errors import InputError

Risk = Literal["exact", "numerics", "optimisation"]
RISKS: tuple[Risk, ...] = ("exact", "numerics", "optimisation")


@dataclass(frozen=True)
class Kind:
    least_risk: Risk
    values: tuple[str, ...] = ()  # With none, a whole number.
    least: int = 1


KINDS = {
    "workers": Kind("exact", least=0),
    "prefetch": Kind("exact"),
    "persistent_workers": Kind("exact", ("true",)),
    "pin_memory": Kind("exact", ("true",)),
    "debug": Kind("exact", ("off",)),
    "gc": Kind("exact", ("rare", "freeze")),
    "empty_cache": Kind("exact", ("rare",)),
    "threads": Kind("numerics"),
    "fused_optimizer": Kind("numerics", ("true",)),
    "tf32": Kind("numerics", ("true",)),
    "cudnn_benchmark": Kind("numerics", ("true", "false")),
    "autocast": Kind("numerics", ("bf16", "fp16")),
    "compile": Kind("numerics", ("true", "cuda-graphs")),
    "cuda_graph": Kind("numerics", ("true",)),
    "steps_per_execution": Kind("numerics"),
    "jit_compile": Kind("numerics", ("true",)),
    "mixed_precision": Kind("numerics", ("bf16", "fp16")),
    "batch_size": Kind("optimisation"),
    "bucket": Kind("optimisation", ("true",)),
    "max_tokens": Kind("optimisation"),
}


def riskiest(*risks: Risk) -> Risk:
    return max(risks, key=RISKS.index, default="exact")


def within(risk: Risk, allowed: Risk) -> bool:
    return RISKS.index(risk) <= RISKS.index(allowed)


def parse_fix(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    kind = KINDS.get(name)
    if kind is None:
        close = difflib.get_close_matches(name, KINDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The fixes are: {', '.join(KINDS)}."
        raise InputError(f"There is no fix named {name!r}. {hint}")
    if kind.values and value.lower() in kind.values:
        return name, value.lower()
    if not kind.values and re.fullmatch(r"[0-9]{1,9}", value) and int(value) >= kind.least:
        return name, str(int(value))
    wanted = " or ".join(kind.values) or f"a whole number from {kind.least}"
    raise InputError(f"The fix {name} takes {wanted}, not {value!r}.")
