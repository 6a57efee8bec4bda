"""Finds the numbers that set a job's learning rates: in its optimizer, groups and schedule."""

import ast
import re
from collections.abc import Iterator

from whyidle.model.terms import JobTerms
from whyidle.readers.syntax import argument_of, path_of
from whyidle.readers.terms.numbers import Numbers
from whyidle.readers.trainer_options import RATE_ARGUMENTS

TORCH_DEFAULTS = {"Adam": 1e-3, "AdamW": 1e-3, "SGD": 1e-3, "RMSprop": 1e-2}


def add(terms: JobTerms, numbers: Numbers, optimizer: str | None) -> None:
    found, given = terms.rates, numbers.arguments(RATE_ARGUMENTS)
    for call in numbers.calls_of(rf"\b{re.escape(optimizer)}") if optimizer else ():
        groups = list(_rates_of_groups(call, numbers))
        if rate := argument_of(call, "lr", 1):
            given.insert(0, rate)
        elif optimizer in TORCH_DEFAULTS and not argument_of(call, "learning_rate", None):
            found += numbers.new_argument(call, "lr", TORCH_DEFAULTS[optimizer]) or ()
        given += groups
    given += [
        each.value
        for each in numbers.nodes
        if isinstance(each, ast.Assign) and isinstance(each.targets[0], ast.Subscript)
        if path_of(each.targets[0])[-1:] == ["lr"]
    ]
    # Plain ones come first, so that in `rate * 10` it is `rate` that is chosen.
    for node in sorted(given, key=lambda each: isinstance(each, ast.BinOp | ast.Call)):
        found += numbers.terms(node, found) or ()
    terms.rates_follow_batch = numbers.follows(found)
    terms.rates = [n for n in dict.fromkeys(found) if n.value and not numbers.follows([n])]


def _rates_of_groups(optimizer: ast.Call, numbers: Numbers) -> Iterator[ast.expr]:
    sources = (n for each in optimizer.args[:1] for n in (each, *numbers.origins(each)))
    for group in (n for each in sources for n in ast.walk(each) if isinstance(n, ast.Dict)):
        entries = zip(group.keys, group.values, strict=True)
        yield from (value for key, value in entries if getattr(key, "value", None) == "lr")
