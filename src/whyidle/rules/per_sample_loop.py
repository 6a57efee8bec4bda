from collections import Counter, defaultdict

from whyidle.account.result import Operators
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT
from whyidle.rules.rule import Case, Claim, Rule

SMALLEST_BATCH = 4
# A count that matches neither samples nor tokens must be this large to be a loop over data.
MANY_REPEATS = 100
MANY_REPEATS_IN_A_TRACE = 1000
# These take the whole batch as their input in any loop, and so say nothing about it.
_INDEXING = ("aten::select", "aten::slice", "aten::unbind", "aten::index", "aten::narrow")
_TAKES_WEIGHTS_FIRST = ("aten::embedding", "aten::t")


def check(case: Case) -> Claim | None:
    operators, timeline = case.account.operators, case.timeline
    if operators is None or timeline is None or not len(operators.events):
        return None
    calls: dict[int, list[tuple[str, list[int] | None]]] = defaultdict(list)
    for stack, name, shape in zip(
        operators.stacks,
        operators.events.name.tolist(),
        operators.events.shape.tolist(),
        strict=True,
    ):
        site = case.recording.stacks.site(stack)
        calls[site].append(
            (timeline.names[name], None if shape == ABSENT else timeline.shapes[shape])
        )
    calls.pop(ABSENT, None)
    loops = _loop_sites(case, calls, operators)
    if not loops:
        return None

    issued = sum(len(calls[site]) for site in loops)
    # The backward pass repeats each forward operator, so the loop has the same part in both.
    takes = {Cause.DISPATCH: case.share(Cause.DISPATCH) * issued / len(operators.events)}
    weights = {site: takes[Cause.DISPATCH] * len(calls[site]) / issued for site in loops}
    for cause in (Cause.PYTHON, Cause.SYNC):
        lines = case.lines(cause)
        total, takes[cause] = sum(lines.values()), 0
        for stack, ns in lines.items():
            if ns and (site := case.recording.stacks.site(stack)) in loops:
                takes[cause] += case.share(cause) * ns / total
                weights[site] += case.share(cause) * ns / total
    if not case.loses_real_time(sum(takes.values())):
        return None
    per_step = round(issued / (operators.steps or 1))
    return Claim(
        f"A loop over samples, tokens or labels issues {per_step:,} operators"
        + (" a step." if operators.steps else "."),
        ["Rewrite it to work on the whole batch at once."],
        case.where(weights),
        {"operators": per_step, "samples": operators.samples},
        takes,
        would_not_help=["a larger batch (the cost is per sample)"],
    )


def _loop_sites(
    case: Case, calls: dict[int, list[tuple[str, list[int] | None]]], operators: Operators
) -> set[int]:
    repeats = {
        site: Counter(name for name, _ in made).most_common(1)[0][1] for site, made in calls.items()
    }
    batch = round((operators.samples or 0) / (operators.backward_passes or 1))
    steps = operators.steps or 1
    # The lines of one loop body stand or fall together, and only some of them show shapes.
    bodies: dict[tuple[int, str, bool], list[int]] = defaultdict(list)
    stacks = case.recording.stacks
    for site, count in repeats.items():
        matches = _matches_the_data(count, operators) if batch >= SMALLEST_BATCH else False
        many = max(MANY_REPEATS, 2 * batch) if batch else MANY_REPEATS_IN_A_TRACE
        if batch != 1 and (matches or count / steps >= many):
            bodies[stacks.node_parent[site], stacks.leaf(site).function, matches].append(site)
    loops = set()
    for (_, _, matches), sites in bodies.items():
        shapes = [
            shape
            for site in sites
            for name, shape in calls[site]
            if shape is not None and name not in _INDEXING + _TAKES_WEIGHTS_FIRST
        ]
        whole = sum(_holds_a_batch(shape, batch, matches) for shape in shapes)
        if whole < len(shapes) / 2 or (not shapes and batch):
            loops.update(sites)
    return loops


def _matches_the_data(repeats: int, operators: Operators) -> bool:
    samples = operators.samples or 0
    per_token = any(
        count and abs(repeats - count) <= max(0.05 * count, samples)
        for count in (operators.tokens, operators.positions)
    )
    return per_token or (repeats % samples == 0 and repeats <= 3 * samples)


def _holds_a_batch(shape: list[int], batch: int, count_matches: bool) -> bool:
    """A loop over time steps or layers passes the whole batch on, and a larger batch cures it."""
    if len(shape) < 2 or max(shape[:-1]) == 1:
        return False
    if not batch:
        return True
    if count_matches:
        return batch in shape[:-1][:2]
    # Heads or time may be folded into the batch, and the last batch of an epoch is short.
    return shape[0] > 1 or batch in shape[:-1]


RULE = Rule(
    "per-sample-loop",
    "in a loop over single samples",
    problem="One line issues operators or copies for each sample, token or label.",
    evidence="The line's operator count matches the samples or tokens, or is very large, and its "
    "inputs lack the batch dimension. A loop over time steps keeps that dimension, and is "
    "`launch-bound`.",
    remedy="Rewrite the line to work on the whole batch. A larger batch does not help.",
    check=check,
)
