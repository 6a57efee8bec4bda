import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from whyidle.account.places import at
from whyidle.account.result import Operators
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT
from whyidle.model.recording import Attached
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.launch_bound import launch_latency_share

SMALLEST_BATCH = 4
# A count that matches neither samples nor tokens must be this large to be a loop over data.
MANY_REPEATS = 100
MANY_REPEATS_IN_A_TRACE = 1000
TINY_OPERATOR_NS = 200_000
RECOVERABLE = 0.8
LEAST_WITH_MATRICES = 0.3  # Where each sample is a matrix, a CPU gains little from a batch.
LEAST_SAMPLED_SHARE = 0.2
LEAST_SHARE_OF_CALLS = 0.08
SHARED_COMPUTING = 0.25
# These take the whole batch as their input in any loop, and so say nothing about it.
_INDEXING = ("aten::select", "aten::slice", "aten::unbind", "aten::index", "aten::narrow")
_ON_PARAMETERS = re.compile(r"\.step\(|clip_grad|zero_grad|\.grad\b|parameters\(\)")
_TAKES_WEIGHTS_FIRST = ("aten::embedding", "aten::t")

Calls = dict[int, list[tuple[str, list[int] | None]]]  # By line: operators, and their first shapes.


def check(context: DeviceContext) -> Claim | None:
    if attached := context.account.process.attached:
        return _from_stacks(context, attached)
    if context.settings.inference and context.account.throughput.batch_size == 1:
        return _of_single_calls(context)
    operators, timeline = context.profile.operators, context.timeline
    if operators is None or timeline is None or not (len(operators.events) and len(timeline.lines)):
        return None
    calls: Calls = defaultdict(list)
    for stack, name, shape in zip(
        operators.stacks,
        operators.events.name.tolist(),
        operators.events.shape.tolist(),
        strict=True,
    ):
        site = context.recording.stacks.site(stack)
        calls[site].append(
            (timeline.names[name], None if shape == ABSENT else timeline.shapes[shape])
        )
    calls.pop(ABSENT, None)
    for site in _over_parameters(context, operators):
        calls.pop(site, None)
    if context.account.on_gpu:  # A line that only reads values waits for the GPU: that is its cost.
        calls = {n: each for n, each in calls.items() if any(op != "aten::item" for op, _ in each)}
    loops = _loop_sites(context, calls, operators)
    if not loops:
        return None

    issued = sum(len(calls[site]) for site in loops)
    in_loop = np.isin([context.recording.stacks.site(n) for n in operators.stacks], list(loops))
    nodes = int(np.append(in_loop, False)[operators.owners()].sum())
    own = (issued + nodes) / (len(operators.events) + len(operators.backward))
    own = max(own, issued / len(operators.events))  # Nodes that add up gradients have no owner.
    takes = {Cause.DISPATCH: context.share(Cause.DISPATCH) * own}
    if latency := launch_latency_share(context):
        takes[Cause.QUEUED] = latency * own
    weights = {site: sum(takes.values()) * len(calls[site]) / issued for site in loops}
    repeated = loops | _run_as_often(context, issued / len(loops))
    # A comprehension has a frame of its own, on the line that gathers its results.
    stacks = context.recording.stacks
    repeated |= {stacks.node_parent[n] for n in loops if stacks.leaf(n).function == "<listcomp>"}
    for cause in (Cause.PYTHON, Cause.SYNC):
        lines = context.lines(cause)
        total, takes[cause] = sum(lines.values()), 0
        for stack, ns in lines.items():
            if ns and (site := context.recording.stacks.site(stack)) in repeated:
                takes[cause] += context.share(cause) * ns / total
                weights[site] = weights.get(site, 0) + context.share(cause) * ns / total
    host_share = sum(takes.values())
    wasted = context.share(Cause.COMPUTE) * _wasted_computing(context, operators, loops)
    if not context.loses_real_time(host_share + wasted):
        return None
    matrices = sum(_holds_a_batch(each, 0, False) for each in _input_shapes(calls, loops))
    has_matrices = matrices > sum(n not in _INDEXING for site in loops for n, _ in calls[site]) / 2
    if has_matrices and not context.account.on_gpu and host_share < LEAST_WITH_MATRICES:
        return None
    per_step = round(issued / (operators.steps or 1))
    return Claim(
        f"A loop over samples, tokens or labels issues {per_step:,} operators"
        + (" a step." if operators.steps else "."),
        ["Rewrite it to work on the whole batch at once."],
        context.where(weights),
        {"operators": per_step, "samples": operators.samples},
        takes,
        estimate=host_share + wasted if wasted > min(host_share, 1 - host_share) / 4 else None,
        curable_share=host_share + wasted if wasted else None,
        would_not_help=["a larger batch (the cost is per sample)"],
    )


def _of_single_calls(context: DeviceContext) -> Claim | None:
    run, stacks = context.run, context.recording.stacks
    assert run is not None
    takes = {each: context.share(each) for each in (Cause.DISPATCH, Cause.PYTHON, Cause.SYNC)}
    takes[Cause.QUEUED] = launch_latency_share(context)
    fixed = sum(takes.values()) + (0 if run.loaders else context.share(Cause.INPUT))
    if fixed < LEAST_SHARE_OF_CALLS:
        return None
    on_gpu, has_tokens = context.account.on_gpu, bool(context.account.throughput.tokens_per_s)
    # A CPU reads all the weights for each call, which the ledger counts as computing. One text's
    # tokens already share that cost, and a large batch of texts only adds padding.
    fills_cpu = has_tokens and not (on_gpu or context.settings.generates)
    spared = max(SHARED_COMPUTING, RECOVERABLE * _share_of_single_rows(context))
    wasted = 0 if on_gpu or fills_cpu else spared * context.share(Cause.COMPUTE)
    size = 8 if fills_cpu else 32
    # The loop is the job's own, however deep in a library the model is called.
    own = [n for n in stacks.nodes(run.training_stacks[-1]) if stacks.leaf(n).origin == "user"]
    where = context.where(dict.fromkeys(own[:1] or run.training_stacks[-1:], 1))[:1]
    verb = "Generate" if context.settings.generates else "Encode or predict"
    claim = Claim(
        "The model is called for one sample at a time, so each pays the fixed cost of a call.",
        [f"{verb} in batches: pass a list of samples, such as {size}, in one call."],
        where,
        {"samples": 1},
        {cause: share for cause, share in takes.items() if share},
        estimate=sum(takes.values()) + wasted if wasted > fixed / 2 else None,
        curable_share=sum(takes.values()) + wasted if wasted else None,
    )
    if run.loaders and run.loaders[0].batch_size == 1:
        built = context.setting(run.loaders[0].built_at)[:1]
        claim.where += built
        claim.fixes = [f"batch_size={size}"]
        claim.advice = [f"Try {context.phrase(claim.fixes[0], claim.fixes[0] + at(built))}."]
    if has_tokens:
        claim.advice.append("Sort the texts by length first, or padding can undo the gain.")
    return claim


def _share_of_single_rows(context: DeviceContext) -> float:
    """Return the share of the operators' time in which they work on one row, as in an MLP."""
    operators, timeline = context.profile.operators, context.timeline
    if operators is None or timeline is None:
        return 0
    is_row = np.array([*(max(each[:-1], default=0) == 1 for each in timeline.shapes), False])
    took_ns = operators.events.end_ns - operators.events.start_ns
    return int(took_ns[is_row[operators.events.shape]].sum()) / max(int(took_ns.sum()), 1)


def _from_stacks(context: DeviceContext, attached: Attached) -> Claim | None:
    """Stacks count no operators, so the loop's own source must show what it is."""
    lines = context.lines(Cause.UNEXPLAINED)
    looping = {stack: count for stack, count in lines.items() if stack in attached.loops}
    share = sum(looping.values()) / max(len(attached.samples), 1)
    # With no update in sight, a loop that holds all the time may be the training loop itself.
    if share < LEAST_SAMPLED_SHARE or (share > 0.97 and not attached.training_stacks):
        return None
    idle = 1 - (context.utilization or 0)
    if idle < LEAST_SAMPLED_SHARE / 2:
        return None  # The loop is where the host waits for a busy GPU.
    return Claim(
        f"{share:.0%} of the stacks lie in a loop that, by its source, handles one item at a time.",
        ["If those are samples, tokens or labels, rewrite it to work on the whole batch at once."],
        context.where(looping),
        {"share_of_stacks": round(share, 2)},
        estimate=RECOVERABLE * min(share, idle),
    )


def _run_as_often(context: DeviceContext, repeats: float) -> set[int]:
    """Lines of plain Python that do the rest of the work for each sample or token."""
    assert context.timeline is not None
    stacks, visits = np.unique(context.timeline.lines.stack, return_counts=True)
    if context.run is None or repeats < MANY_REPEATS:
        return set()
    return set(stacks[(visits >= repeats / 2) & (visits <= 12 * repeats)].tolist()) - {ABSENT}


def _over_parameters(context: DeviceContext, operators: Operators) -> set[int]:
    """Optimizers and gradient clipping loop over the weights, however many samples there are."""
    stacks = context.recording.stacks
    return {
        site
        for site in map(stacks.site, set(operators.stacks))
        if site != ABSENT and _ON_PARAMETERS.search(stacks.leaf(site).code or "")
    }


def _wasted_computing(context: DeviceContext, operators: Operators, loops: set[int]) -> float:
    """Roughly the part of the arithmetic that batching would spare.

    A tiny operator can have a large backward pass: each single lookup in an embedding fills and
    adds a gradient the size of the whole table.
    """
    forward, backward = operators.events, operators.backward
    forward_ns, backward_ns = forward.end_ns - forward.start_ns, backward.end_ns - backward.start_ns
    sites = np.array([context.recording.stacks.site(stack) for stack in operators.stacks])
    tiny = [site for site in loops if forward_ns[sites == site].mean() < TINY_OPERATOR_NS]
    if context.account.on_gpu or not tiny:
        return 0
    spared = np.zeros(len(sites) + 1)  # The last is for nodes with no known operator.
    for rows in (np.flatnonzero(sites == site) for site in tiny):
        # One operator on the batch costs more than one on a sample, and far less than all of those.
        repeats = np.bincount(forward.name[rows]).max() / (operators.steps or 1)
        spared[rows] = max(1 - repeats ** (-2 / 3), RECOVERABLE)
    spared_ns = spared[:-1] @ forward_ns + spared[operators.owners()] @ backward_ns
    return float(spared_ns) / max(int(forward_ns.sum() + backward_ns.sum()), 1)


def _loop_sites(
    context: DeviceContext,
    calls: Calls,
    operators: Operators,
) -> set[int]:
    repeats = {
        site: Counter(name for name, _ in made).most_common(1)[0][1] for site, made in calls.items()
    }
    batch = round((operators.samples or 0) / (operators.backward_passes or 1))
    steps = operators.steps or 1
    # The lines of one loop body stand or fall together, and only some of them show shapes.
    bodies: dict[tuple[int, str, bool], list[int]] = defaultdict(list)
    stacks = context.recording.stacks
    for site, count in repeats.items():
        matches = _matches_the_data(count, operators) if batch >= SMALLEST_BATCH else False
        many = max(MANY_REPEATS, 2 * batch) if batch else MANY_REPEATS_IN_A_TRACE
        if batch != 1 and (matches or count / steps >= many):
            bodies[stacks.node_parent[site], stacks.leaf(site).function, matches].append(site)
    loops = set()
    for (_, _, matches), sites in bodies.items():
        shapes = _input_shapes(calls, sites)
        whole = sum(_holds_a_batch(shape, batch, matches) for shape in shapes)
        if whole < len(shapes) / 2 or (not shapes and batch):
            loops.update(sites)
    return loops


def _input_shapes(calls: Calls, sites: Iterable[int]) -> list[list[int]]:
    return [
        shape
        for site in sites
        for name, shape in calls[site]
        if shape is not None and name not in _INDEXING + _TAKES_WEIGHTS_FIRST
    ]


def _matches_the_data(repeats: int, operators: Operators) -> bool:
    samples = operators.samples or 0
    steps = operators.steps or 1
    per_token = repeats / steps >= MANY_REPEATS and any(
        count and abs(repeats - count) <= max(0.05 * count, samples)
        for count in (operators.tokens, operators.positions)
    )
    # Small numbers are multiples of each other by chance.
    most_per_sample = 3 if samples / steps >= 16 else 1
    return per_token or (repeats % samples == 0 and repeats <= most_per_sample * samples)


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
    "`launch-bound`. In inference: the model is called for one sample at a time. Under `attach`: "
    "a fifth of the stacks lie in a loop over data whose rounds do not depend on each other.",
    remedy="Rewrite the line to work on the whole batch. A larger batch does not help.",
    check=check,
)
