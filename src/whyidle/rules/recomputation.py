from whyidle.account.compute import RECOMPUTATION, breakdown_of
from whyidle.account.result import LineWeights
from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

# One forward pass more, where a step is about a forward pass and two for the backward one.
RECOMPUTED_SHARE = 0.25
# Without it a job's peak may be several times as high.
MOST_MEMORY_SHARE = 0.25


def _measured_share(context: DeviceContext) -> float:
    timeline, is_profiled = context.timeline, context.account.profiled
    if not (is_profiled and timeline and timeline.modules and timeline.modules.recomputed_ns):
        return 0
    breakdown = breakdown_of(context.account, timeline, 1)
    return sum(n.ms for n in breakdown.modules if n.name == RECOMPUTATION) if breakdown else 0


def _checkpointed_lines(context: DeviceContext) -> LineWeights:
    """Return the lines that call torch's `checkpoint`."""
    assert context.run is not None
    stacks, lines = context.recording.stacks, {}
    for node in stacks.all_nodes(set(context.run.samples.stack.tolist())):
        frame = stacks.leaf(node)
        if frame.file.endswith("/torch/utils/checkpoint.py") and frame.function.endswith(
            "checkpoint"
        ):
            lines[stacks.site(node)] = 1.0
    return lines


def check(context: DeviceContext) -> Claim | None:
    settings, run = context.settings, context.run
    used_bytes, total_bytes = settings.reserved_bytes, settings.memory_bytes
    measured = _measured_share(context)
    if run is None or not (settings.checkpointing or measured):
        return None
    recomputed = measured or RECOMPUTED_SHARE
    memory = ""
    if context.account.on_gpu:
        if not (used_bytes and total_bytes) or used_bytes > MOST_MEMORY_SHARE * total_bytes:
            return None
        memory = (
            f", although the job uses {used_bytes / 2**20:,.0f} of {total_bytes / 2**20:,.0f} MiB"
        )
    estimate = recomputed * context.account.share(Cause.COMPUTE, Cause.DISPATCH)
    if not context.loses_real_time(estimate):
        return None
    how = context.phrase("checkpointing=off", "by taking out the call that enables it")
    return Claim(
        f"Gradient checkpointing runs each forward pass twice to save memory{memory}.",
        [f"Switch it off if memory allows: {how}."],
        context.place_of("checkpointing=off")
        or context.where(_checkpointed_lines(context))
        or context.model_call(),
        {"reserved_bytes": used_bytes, "memory_bytes": total_bytes},
        estimate=estimate,
        needless_share=recomputed * context.share(Cause.COMPUTE),
        fixes=["checkpointing=off"] * settings.checkpointing,
    )


RULE = Rule(
    "recomputation",
    "recomputing activations",
    problem="Gradient checkpointing repeats the forward pass, to save memory that is not short.",
    evidence="The backward pass calls modules, or a model of transformers, diffusers or timm has "
    "it switched on; and the job holds "
    "under a quarter of its GPU's memory or runs on a CPU. The loss is an estimate.",
    remedy="Switch it off.",
    check=check,
)
