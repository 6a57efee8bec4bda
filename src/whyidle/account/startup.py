"""Divides the time before the first step's end."""

import re
from collections import Counter

from whyidle.account import places
from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.model.recording import Run
from whyidle.model.report import Startup
from whyidle.model.stacks import Frame, Stacks
from whyidle.readers.known_code import startup_part

# Only where no known code is on the stack.
_BY_NAME = [
    ("data", re.compile(r"data|corpus|tokeni[sz]|vocab|preprocess|read_|download|loader", re.I)),
    ("model", re.compile(r"model|net\b|network|weights|checkpoint|optimi[sz]er", re.I)),
]
PARTS = ("imports", "data", "model", "compile", "first step", "other")
LEAST_LINE_SHARE = 0.15


def startup_of(run: Run, stacks: Stacks, launched_ns: int) -> Startup | None:
    if run.import_ns is None:
        return None
    end_ns = int(run.steps.end_ns[0])
    samples = run.samples.take(run.samples.at_ns <= end_ns)
    spans = run.spans.take((run.spans.cause == Cause.COMPILE) & (run.spans.end_ns <= end_ns))
    for start_ns, stop_ns in zip(spans.start_ns, spans.end_ns, strict=True):
        samples = samples.take((samples.at_ns < start_ns) | (samples.at_ns > stop_ns))
    parts_ns = Counter({"imports": run.import_ns, "compile": int(spans.own_ns.sum())})
    on_the_way, lines = stacks.all_nodes(run.training_stacks), {}
    for stack, ns in sum_by(samples.stack, samples.weight_ns).items():
        part = _part(stacks.nodes(stack)[::-1], stacks, on_the_way)
        parts_ns[part] += int(ns)
        is_own = any(each.origin == "user" for each in stacks.walk(stack))
        if is_own and part not in ("imports", "first step"):
            lines[stack] = float(ns)
    whole_ns = end_ns - launched_ns
    parts_ns["other"] += max(whole_ns - parts_ns.total(), 0)
    scale = whole_ns / max(parts_ns.total(), 1) / 1e9
    is_notable = sum(lines.values()) >= LEAST_LINE_SHARE * whole_ns
    where = places.heaviest(stacks, lines) if is_notable else []
    parts_s = {part: round(parts_ns[part] * scale, 3) for part in PARTS if parts_ns[part]}
    return Startup(parts_s, where[:1] + [each for each in where[1:] if each.role == "caller"])


def _part(nodes: list[int], stacks: Stacks, on_the_way: set[int]) -> str:
    """`nodes` run from the outermost in. A job may do all its training inside one import."""
    frames: list[Frame] = [stacks.leaf(each) for each in nodes if each not in on_the_way]
    known = [part for part in map(startup_part, frames) if part]
    if known:
        return next((part for part in ("imports", "compile") if part in known), known[0])
    if any(each in on_the_way and stacks.leaf(each).origin == "framework" for each in nodes[-1:]):
        return "first step"
    named = (f"{each.function} {each.code}" for each in frames if each.is_worth_naming)
    return next((part for text in named for part, name in _BY_NAME if name.search(text)), "other")
