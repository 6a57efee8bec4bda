from collections import Counter

from whyidle.account.places import at, is_library_loop
from whyidle.account.track import union
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT
from whyidle.model.timeline import HostKind
from whyidle.rules.common import small_operators
from whyidle.rules.common.rule import CHANGES_LEARNING, Claim, DeviceContext, Rule

# Every job pays some dispatch, and a profiler inflates it.
LEAST_SHARE = 0.30
# Less is enough when the device is idle this much and nothing larger explains it.
LEAST_SHARE_AS_MAIN_CAUSE = 0.20
LEAST_IDLE = 0.35
STEPS_PER_EXECUTION = 32
LONGEST_LATENCY_NS = 30_000


def check(context: DeviceContext) -> Claim | None:
    ledger, latency = context.account.ledger, launch_latency_share(context)
    share = context.share(Cause.DISPATCH) + latency
    assert ledger is not None
    others = [cause for cause in Cause if cause not in (*WORKING, Cause.DISPATCH, Cause.QUEUED)]
    is_main_cause = 1 - ledger.share(*WORKING) >= LEAST_IDLE and all(
        ledger.share(cause) < share for cause in others
    )
    # The Python between many small operators is the cost of calling them too.
    with_python = share + context.share(Cause.PYTHON)
    if share < LEAST_SHARE and not (is_main_cause and with_python >= LEAST_SHARE_AS_MAIN_CAUSE):
        return None
    operators, on_gpu = context.profile.operators, context.account.on_gpu
    per_step = len(operators.events) // operators.steps if operators and operators.steps else None
    issued = Counter(operators.stacks if operators else ())
    claim = Claim(
        "The operators are so small that launching them takes much of the step: the model, at "
        f"this batch size, is too small to fill this {'GPU' if on_gpu else 'CPU'}.",
        [],
        # The backward pass only repeats these operators, so its line would tell nothing.
        context.where(
            {n: count for n, count in issued.items() if not context.is_blamed(n)} or dict(issued)
        ),
        {"forward_operators_per_step": per_step},
        {Cause.DISPATCH: share - latency} | ({Cause.QUEUED: latency} if latency else {}),
    )
    if operators and (loop := small_operators.main_loop(context)):
        # The rest of the dispatch stays when the loop has gone.
        own = sum(loop.sites.values()) / (len(operators.events) + len(operators.backward))
        if not any(map(context.is_blamed, loop.sites)):
            takes = claim.takes | {Cause.PYTHON: context.share(Cause.PYTHON)}
            takes = {cause: each * own for cause, each in takes.items()}
            where = context.where(loop.sites)
            return Claim(loop.message, [loop.advice], where, claim.evidence, takes)
        if share * (1 - own) < LEAST_SHARE_AS_MAIN_CAUSE:  # An earlier finding has its cure.
            return None
    if not context.is_eager:
        _advise_on_graph(context, claim)
    else:
        _advise_on_eager(context, claim)
    # An earlier rule that took most of the dispatch found a cost per sample.
    if share - latency > ledger.share(Cause.DISPATCH) / 2:
        option = f" ({context.phrase('batch_size', '')})" if context.control("batch_size") else ""
        claim.advice.insert(
            0 if context.settings.compiles_step else 1,
            f"Try a larger batch{option}, and compare samples or tokens per second."
            + ("" if context.settings.inference else f" {CHANGES_LEARNING}"),
        )
    if context.run is None:
        context.notes.append("The profiler slows the CPU, so a trace overstates launch overhead.")
    return claim


def launch_latency_share(context: DeviceContext) -> float:
    """The queued time of kernels that the host launched only just before they ran.

    A host that keeps a few microseconds ahead hides its dispatch behind the launches' latency.
    """
    account, timeline = context.account, context.timeline
    if timeline is None or account.profile.work is None or account.profile.track is None:
        return 0
    work = account.profile.work.take(account.profile.work.launch != ABSENT)
    launched_ns = timeline.host.end_ns[work.launch]
    is_late = work.start_ns - launched_ns < LONGEST_LATENCY_NS
    queued = account.profile.track.holds(Cause.QUEUED)
    latency_ns = queued.between(*union(launched_ns[is_late], work.start_ns[is_late])).sum()
    all_ns = account.profile.track.totals_ns(*account.profile.judged_ns).get(Cause.QUEUED, 0)
    assert account.ledger is not None
    rest = account.ledger.share(Cause.QUEUED) * (1 - min(int(latency_ns) / max(all_ns, 1), 1))
    return max(context.share(Cause.QUEUED) - rest, 0)


def _advise_on_eager(context: DeviceContext, claim: Claim) -> None:
    settings, timeline, on_gpu = context.settings, context.timeline, context.account.on_gpu
    names = timeline.names if timeline else []
    is_recurrent = "aten::lstm" in names or "aten::gru" in names
    has_graphs = bool(timeline and HostKind.GRAPH_LAUNCH in timeline.host.kind)
    is_compiled = settings.compiled or any(each.startswith("Torch-Compiled") for each in names)
    is_fused = settings.fused_optimizer or any(each.startswith("aten::_fused_") for each in names)
    graphs = ' with mode="reduce-overhead"' * (
        on_gpu and not (has_graphs or small_operators.reads_on_the_host(context))
    )
    ways = {}
    if not (is_recurrent or is_compiled):
        ways["compile=true"] = context.phrase("compile=true", f"torch.compile{graphs}")
    has_optimizer = timeline is None or HostKind.OPTIMIZER in timeline.host.kind
    if has_optimizer and not (is_fused or settings.inference):
        ways["fused_optimizer=true"] = context.phrase(
            "fused_optimizer=true", "fused=True in the optimizer"
        )
    claim.fixes, claim.advice = list(ways), [f"Try {', and '.join(ways.values())}."] * bool(ways)
    if is_compiled and graphs:
        claim.advice.append(f"Compile{graphs}, for CUDA graphs.")
    elif graphs and not settings.inference:
        way = "whyidle.feed.GraphedStep"
        if (context.account.process.world_size or 1) > 1:
            way = "torch.cuda.make_graphed_callables on the model, before DDP wraps it"
        elif context.run and is_library_loop(context.recording.stacks, context.run.training_stacks):
            way = "whyidle tune and then run --apply, since the loop is a library's"
        way = context.phrase("compile=cuda-graphs", way)
        claim.advice.insert(0, f"Replay the step as a CUDA graph, with {way}.")
        claim.fixes.insert(0, "cuda_graph=true")
    if is_recurrent:
        claim.advice.append("torch.compile does not capture nn.LSTM or nn.GRU.")


def _advise_on_graph(context: DeviceContext, claim: Claim) -> None:
    settings = context.settings
    claim.evidence, claim.fixes, claim.advice = {}, [], []
    claim.where = context.where(context.lines(Cause.DISPATCH)) or context.model_call()
    if not settings.compiles_step:
        wrapper = "jax.jit" if (settings.framework or "").startswith("jax") else "tf.function"
        claim.message = "The step is not compiled, so Python starts each operation by itself."
        claim.advice = [f"Put the whole step, with its update, under {wrapper}."]
    elif settings.trainer:
        if settings.can_group_steps and settings.steps_per_execution == 1:
            claim.fixes.append(f"steps_per_execution={STEPS_PER_EXECUTION}")
        if settings.can_group_steps and not settings.jit_compile:
            claim.fixes.append("jit_compile=true")
        if claim.fixes:
            options = " or ".join(claim.fixes).replace("true", "True")
            claim.advice = [f"Try {options}{at(context.setting(settings.compiled_at))}."]
    elif (settings.framework or "").startswith("jax"):
        claim.advice = ["Make several steps in one compiled call, with jax.lax.scan."]
    else:
        has_xla = settings.jit_compile or any(
            "Xla" in n for n in (context.timeline.names if context.timeline else ())
        )
        claim.advice = [
            "Make several steps in one compiled call"
            + ("." if has_xla else ", and compile that with XLA.")
        ]


RULE = Rule(
    "launch-bound",
    "launching many small operators",
    problem="The device finishes each operator before the host can start the next.",
    evidence="Dispatch, with the latency of launches that come only just in time, takes 30% of "
    "the step; or, where it is the main reason for idleness, 20% "
    "with the Python between the operators. Short kernels alone prove nothing.",
    remedy="A larger batch, which changes learning; torch.compile; CUDA graphs; a fused optimizer; "
    "`steps_per_execution` and `jit_compile` in Keras. For a loop over tensors, `_foreach_` "
    "operators; for one over experts, a grouped product. A small model may never fill a large GPU: "
    "watch samples per second, not utilisation.",
    check=check,
)
