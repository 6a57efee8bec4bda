from collections import Counter

from whyidle.account.places import at
from whyidle.account.track import union
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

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
    graphs = ', with mode="reduce-overhead" for CUDA graphs' if on_gpu else ""
    claim = Claim(
        "The operators are so small that starting them takes much of the step: the model, at "
        f"this batch size, is too small to fill this {'GPU' if on_gpu else 'CPU'}.",
        [f"Try torch.compile{graphs}, and a fused optimizer."],
        # The backward pass only repeats these operators, so its line would tell nothing.
        context.where(dict(Counter(operators.stacks if operators else ()))),
        {"forward_operators_per_step": per_step},
        {Cause.DISPATCH: share - latency} | ({Cause.QUEUED: latency} if latency else {}),
        fixes=["compile=true", "fused_optimizer=true"],
    )
    if not context.is_eager:
        _advise_on_graph(context, claim)
    elif context.timeline and any(n in ("aten::lstm", "aten::gru") for n in context.timeline.names):
        claim.advice = ["Try a fused optimizer. torch.compile does not capture nn.LSTM or nn.GRU."]
        claim.fixes.remove("compile=true")
    is_inference = context.settings.inference
    if context.is_eager and is_inference:
        claim.advice, claim.fixes = [f"Try torch.compile{graphs}."], ["compile=true"]
    elif context.is_eager and on_gpu:
        claim.advice.insert(0, "Replay the step as a CUDA graph, with whyidle.feed.GraphedStep.")
        claim.fixes.insert(0, "cuda_graph=true")
    # An earlier rule that took most of the dispatch found a cost per sample.
    if share - latency > ledger.share(Cause.DISPATCH) / 2:
        claim.advice.insert(
            0 if context.settings.compiles_step else 1,
            "Try a larger batch, and compare samples or tokens per second."
            + ("" if is_inference else " It changes learning, so check the loss."),
        )
    if context.run is None:
        context.notes.append("The profiler slows the host, so a trace overstates dispatch.")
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


def _advise_on_graph(context: DeviceContext, claim: Claim) -> None:
    settings = context.settings
    claim.evidence, claim.fixes, claim.advice = {}, [], []
    training = context.run.training_stacks[:1] if context.run else []
    claim.where = context.where(context.lines(Cause.DISPATCH) or dict.fromkeys(training, 1))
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
    else:
        claim.advice = ["Compile with XLA, and make several steps in one compiled call."]


RULE = Rule(
    "launch-bound",
    "starting many small operators",
    problem="The device finishes each operator before the host can start the next.",
    evidence="Dispatch, with the latency of launches that come only just in time, takes 30% of "
    "the step; or, where it is the main reason for idleness, 20% "
    "with the Python between the operators. Short kernels alone prove nothing.",
    remedy="A larger batch, which changes learning; torch.compile; CUDA graphs; a fused optimizer; "
    "`steps_per_execution` and `jit_compile` in Keras. A small model may never fill a large GPU: "
    "watch samples per second, not utilisation.",
    check=check,
)
